"""Operations that combine many elements: products, pools, reductions and norms."""
