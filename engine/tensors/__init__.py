"""Tensors: their types, their quantization, and the ways in which they arrive."""
