"""OpenCL kernels beside PyTorch on one GPU: `python -m benchmarks.kernels.gpu`."""
