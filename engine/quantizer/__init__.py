"""Static quantization: from a float32 graph and typical inputs to a graph in 8 bits.

A digest covers all that is computed here. So it uses our own kernels, counts of integers, and those
NumPy operations that round each element once. Floats are summed only in an order that we state.
"""
