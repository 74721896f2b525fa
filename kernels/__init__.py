"""Arithmetic on buffers. Nothing here knows of requests, names or pools.

A `Program` is a list of `Step`s over `Buffer`s. A `Backend` (the CPU, or one OpenCL device)
compiles it into an `Executable`. Every backend runs every step, and gives the same bytes for all
but the float32 sums of `Gemm` and `Conv`.
"""
