"""Seeded random programs, in families. Importing a module registers its families."""

from tests.kernels.cases import (
    elementwise,
    networks,
    products,
    recurrence,
    reductions,
    tensors,
    transformers,
)
from tests.kernels.cases.draw import FAMILIES

__all__ = [
    "FAMILIES",
    "elementwise",
    "networks",
    "products",
    "recurrence",
    "reductions",
    "tensors",
    "transformers",
]
