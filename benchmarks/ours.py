"""gemmserve as a contender."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contender import Contender
from benchmarks.problems import INPUT_SCALE, Problem
from benchmarks.shapes import Gemm
from gemmserve.kernels import steps
from gemmserve.kernels.backend import Prepared
from gemmserve.kernels.buffers import Buffer, Constant
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import FloatStage, IntegerStage
from tests.reference.fixed_point import derive_rescale


class _NoCache:
    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        return prepare()

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        return True


@contextmanager
def contender(problem: Problem, threads: int, isa: str, rounding: str) -> Iterator[Contender]:
    shape, offsets = problem.shape, problem.offsets
    x, y = Buffer(problem.input.dtype, shape.input), Buffer(problem.input.dtype, shape.output)
    bias = None if problem.bias is None else Constant.of(problem.bias)
    fields: dict[str, Any] = {"stage": FloatStage(bias=bias)}
    if problem.quantized:
        by = derive_rescale(rounding, INPUT_SCALE, problem.weight_scale, problem.output_scale)
        stage = IntegerStage(bias=bias, rescale=by, zero_point=offsets.output, low=0, high=255)
        fields = {"stage": stage, "input_zero_point": offsets.input}
        if offsets.weights:
            fields["weight_zero_point"] = np.full(shape.output[-1], offsets.weights, np.int32)
    step: steps.Step
    if isinstance(shape, Gemm):
        x, y = x.reshape(1, *x.shape), y.reshape(1, *y.shape)
        step = steps.Gemm(input=x, weights=Constant.of(problem.weights[None]), output=y, **fields)
    else:
        window = steps.Window((shape.kernel,) * 2, (shape.stride,) * 2, padding=(shape.pad,) * 2)
        w = Constant.of(problem.weights.transpose(0, 2, 3, 1))
        step = steps.Conv(
            input=x, weights=w, output=y, window=window, groups=shape.groups, **fields
        )
    program = Program((x,), (y,), (step,))
    backend = CpuBackend(threads=threads, isa=isa)
    executable = backend.compile(program, _NoCache())
    run = partial(executable.run, [problem.input.reshape(x.shape)])
    yield Contender(run, lambda: run()[0], executable.kernels[0])
    backend.close()
