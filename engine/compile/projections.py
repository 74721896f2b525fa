"""Makes one product of those that share their input and whose results are only joined.

Such are the queries, keys and values of attention. No byte changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer, Constant
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Concat, Gemm, Step


def join_projections(steps: Sequence[Step], outputs: Sequence[Buffer]) -> list[Step]:
    readers = Counter(buffer.memory for buffer in outputs)
    readers.update(buffer.memory for step in steps for buffer in step.reads)
    kept: dict[object, Step] = {}
    groups: dict[Hashable, Hashable] = {}  # so that weights are copied into one product at most
    for step in steps:
        if isinstance(step, Concat) and (products := _products(step, kept, readers)):
            keys = tuple(_constant(one.weights).key for one in products)
            if len(set(keys)) == len(keys) and all(
                groups.setdefault(k, keys) == keys for k in keys
            ):
                for product in products:
                    del kept[product.output.memory]
                step = _joined(products, step.output)
        kept[step.output.memory] = step
    return list(kept.values())


def _products(concat: Concat, writers: dict[object, Step], readers: Counter[object]) -> list[Gemm]:
    products, kinds = [], set()
    for part in concat.inputs:
        step = writers.get(part.memory)
        if not isinstance(step, Gemm) or not isinstance(stage := step.stage, FloatStage):
            return []
        if readers[part.memory] > 1 or step.output.shape != (1, *part.shape):
            return []
        fixed = all(isinstance(one, Constant) for one in (step.weights, stage.bias) if one)
        if not fixed or stage.addend or stage.sum_bias:
            return []
        by_row = (step.input, step.row_zero_point, stage.row_scale)
        alike = step.transposed, step.weights.dtype, step.input_zero_point, stage.low, stage.high
        kinds.add((*alike, *(one and one.memory for one in by_row)))
        products.append(step)
    return products if len(kinds) == 1 else []


def _joined(products: list[Gemm], output: Buffer) -> Gemm:
    first, widths = products[0], [one.output.shape[2] for one in products]
    stages = [one.stage for one in products if isinstance(one.stage, FloatStage)]

    def by_column(parts: Sequence[Array | None], neutral: np.generic) -> Array | None:
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, widths, strict=True)
        return np.concatenate([np.full(n, neutral) if one is None else one for one, n in pairs])

    weights, axis = [_constant(one.weights) for one in products], 1 if first.transposed else 2
    shape = tuple(sum(widths) if at == axis else n for at, n in enumerate(first.weights.shape))
    biases = [_constant(one.bias).load() if one.bias else None for one in stages]
    bias = by_column(biases, FLOAT32.type(-0.0))
    return replace(
        first,
        weights=Constant(
            first.weights.dtype,
            shape,
            (shape, axis, *(one.key for one in weights)),
            lambda: np.concatenate([one.load() for one in weights], axis),
        ),
        weight_zero_point=by_column([one.weight_zero_point for one in products], INT32.type(0)),
        stage=replace(
            stages[0],
            scale=by_column([one.scale for one in stages], FLOAT32.type(1)),
            bias=None if bias is None else Constant.of(bias),
        ),
        output=output.reshape(1, *output.shape),
    )


def _constant(buffer: Buffer) -> Constant:
    assert isinstance(buffer, Constant)
    return buffer
