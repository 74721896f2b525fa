"""ONNX Runtime, with its input and output bound beforehand."""

from __future__ import annotations

from functools import partial

import numpy as np

from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import Problem
from benchmarks.harness.shapes import Gemm
from benchmarks.peers.onnx_model import onnx_model
from benchmarks.peers.runtimes import onnx_session
from gemmserve.kernels.buffers import Array


def build(
    problem: Problem,
    threads: int,
    *,
    channels_last: bool = True,
    unsigned_weights: bool = False,
    precise: bool = False,
) -> Contender:
    if isinstance(problem.shape, Gemm) and not channels_last:
        raise UnsupportedError
    session = onnx_session(onnx_model(problem, channels_last, unsigned_weights), threads, precise)

    x, y = problem.input, np.empty(problem.shape.output, problem.input.dtype)
    if not channels_last:
        x, y = (np.ascontiguousarray(image.transpose(0, 3, 1, 2)) for image in (x, y))
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, x)  # the binding keeps x alive
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    run = partial(session.run_with_iobinding, binding)

    def output() -> Array:
        run()
        return y if channels_last else y.transpose(0, 2, 3, 1)

    return Contender(run, output)
