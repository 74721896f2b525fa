"""Seeded operators and models with known results, by which anyone can check a device."""
