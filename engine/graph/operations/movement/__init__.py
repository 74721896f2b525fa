"""Operations that move, pick or resample elements."""
