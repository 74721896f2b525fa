"""docs/arithmetic.md in plain NumPy, written to be obviously right.

It takes the descriptions of steps from the product and none of its arithmetic.
"""

from gemmserve.kernels.reference.backend import ReferenceBackend, evaluate

__all__ = ["ReferenceBackend", "evaluate"]
