"""gemmserve as a contender: a configured function on stored weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.harness.contender import Contender
from benchmarks.harness.problems import INPUT_SCALE, Problem
from benchmarks.harness.shapes import Gemm
from gemmserve import Engine, Tensor, TensorInfo


@contextmanager
def contender(problem: Problem, threads: int, isa: str, rounding: str) -> Iterator[Contender]:
    shape, offsets = problem.shape, problem.offsets
    x, weights = TensorInfo(shape.input), Tensor(problem.weights)
    fields: dict[str, Any] = {"bias": problem.bias}
    if problem.quantized:
        x = TensorInfo(shape.input, "uint8", scale=INPUT_SCALE, zero_point=offsets.input)
        weights = Tensor(
            problem.weights,
            scale=problem.weight_scale,
            zero_point=offsets.weights,
            axis=shape.channel_axis,
        )
        output = {"dtype": "uint8", "scale": problem.output_scale, "zero_point": offsets.output}
        fields |= {"output": output, "rounding": rounding}

    with Engine(threads=threads, devices="cpu", cpu_isa=isa) as engine:
        engine.weights.put("w", weights)
        if isinstance(shape, Gemm):
            function = engine.configure("gemm", a=x, b="w", **fields)
            run = partial(function.run, a=problem.input)
        else:
            fields |= {"strides": shape.stride, "pads": shape.pad, "groups": shape.groups}
            function = engine.configure(
                "conv", input=x, weights="w", layout="NHWC", weights_layout="OIHW", **fields
            )
            run = partial(function.run, input=problem.input)
        yield Contender(run, lambda: run().data, function.kernel)
