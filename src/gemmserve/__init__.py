"""Quantized operators and models, with the same bytes on every device."""
