"""A request for each kind of kernel that the operators have."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, get_args

from gemmserve.engine.api.verify.seeded import Seeded
from gemmserve.engine.ops.parts.rescale import Rounding
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import INT8, INT16, INT32, UINT8

_BYTES = {"dtype": "uint8", "scale": 0.11, "zero_point": 120}


def requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, operator and fields. Sizes leave partial tiles at every edge."""
    draw = Seeded("operators")

    def data(*shape: int, scale: float = 0.02) -> Tensor:
        return Tensor(draw.integers(UINT8, *shape), scale=scale, zero_point=131)

    def weights(*shape: int) -> Tensor:
        scales = draw.floats(shape[0], within=0.001, around=0.002)
        return Tensor(draw.integers(INT8, *shape), scale=scales, axis=0)

    def bias(length: int) -> Tensor:
        return Tensor(draw.integers(INT16, length).astype(INT32))

    for rows in (1, 7, 150):
        floats = {"a": draw.floats(rows, 300), "b": draw.floats(300, 141), "bias": draw.floats(141)}
        yield f"float32 gemm of {rows}×300×141", "gemm", floats | {"activation": "tanh"}
        product = {"a": data(rows, 300), "b": weights(141, 300), "transpose_b": True}
        yield f"int8 gemm of {rows}×300×141", "gemm", product
    yield "top_k", "gemm", product | {"top_k": 9, "output": {"dtype": "float32"}}
    for rule in get_args(Rounding):
        stage = {"bias": bias(141), "output": _BYTES, "rounding": rule}
        yield f"int8 gemm, rounded by {rule}", "gemm", product | stage

    image, levels = draw.floats(2, 48, 19, 21), data(2, 48, 19, 21)
    for name, shape, window in (
        ("3×3", (40, 48, 3, 3), {"pads": 1}),
        ("strided", (40, 48, 5, 5), {"strides": 2}),
        ("depthwise", (48, 1, 3, 3), {"pads": 1, "groups": 48}),
    ):
        yield (
            f"float32 {name} conv",
            "conv",
            {"input": image, "weights": draw.floats(*shape)} | window,
        )
        fields = {"input": levels, "weights": weights(*shape), "bias": bias(shape[0])}
        yield f"int8 {name} conv", "conv", fields | window | {"output": _BYTES}

    parts = [data(9, 70), data(9, 33, scale=0.3)]
    yield "concat", "concat", {"inputs": parts, "axis": 1, "output": _BYTES}
    yield "reduce", "reduce", {"input": levels, "axis": 1}
    yield "quantize", "requantize", {"input": draw.floats(5, 301, within=15), "output": _BYTES}

    cells, lstm = 40, dict[str, Any]()
    for gate in ("input", "forget", "cell", "output"):
        lstm[f"{gate}_gate_bias"] = bias(cells)
        for source in ("input", "recurrent"):
            lstm[f"{source}_to_{gate}_weights"] = Tensor(draw.integers(INT8, cells, cells), 0.002)
    states = {"output_state_in": {"scale": 2**-7}, "cell_state_in": {"scale": 2**-12}}
    yield (
        "qlstm",
        "qlstm",
        {"input": Tensor(draw.integers(INT8, 6, 3, cells), 0.01)} | lstm | states,
    )
