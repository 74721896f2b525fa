"""Arithmetic on buffers. Nothing here knows of requests, names or pools.

A `Program` is a list of `Step`s over `Buffer`s. A `Backend` (the CPU, or one OpenCL device)
compiles it into an `Executable`. Every backend runs every step, and gives the bytes of
`reference/`.
"""
