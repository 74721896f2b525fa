"""NumPy's matmul."""

from __future__ import annotations

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import Problem
from benchmarks.harness.shapes import Gemm
from gemmserve.kernels.buffers import Array


def build(problem: Problem, threads: int) -> Contender:
    if not isinstance(problem.shape, Gemm):
        raise UnsupportedError
    threadpool_limits(threads, user_api="blas")
    output = np.empty(problem.shape.output, np.float32)
    product = partial(np.matmul, problem.input, problem.weights, out=output)
    if (bias := problem.bias) is None:
        return Contender(product, product)

    def with_bias() -> Array:
        np.add(product(), bias, out=output)
        return output

    return Contender(with_bias, with_bias)
