"""ONNX Runtime, with its input and output bound beforehand."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnxruntime

from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import Problem
from benchmarks.harness.shapes import Gemm
from benchmarks.peers.onnx_model import onnx_model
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
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    if precise:
        options.add_session_config_entry("session.x64quantprecision", "1")
    model = onnx_model(problem, channels_last, unsigned_weights)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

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
