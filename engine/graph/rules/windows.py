"""What convolutions and pools share: ONNX's window attributes, and signals seen as images."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.graph import malformed, unsupported
from gemmserve.engine.graph.placed import Placed, channels_last
from gemmserve.engine.ops.parts.pool import Sliding


def as_image(call: Call, tensor: Placed) -> Value:
    """NHWC, or OHWI for weights. A signal of one dimension becomes one row."""
    if tensor.rank not in (3, 4):
        raise unsupported("windows must have one or two dimensions")
    value = tensor.arranged(call.builder, channels_last(tensor.rank)).value
    if tensor.rank == 4:
        return value
    axis = value.info.axis
    return value.reshape((value.shape[0], 1, *value.shape[1:]), axis and axis + 1)


def from_image(value: Value, rank: int, dequantized: bool) -> Placed:
    if rank == 3:
        value = value.reshape((value.shape[0], *value.shape[2:]))
    return Placed(value, channels_last(rank), dequantized)


def read(call: Call, image: Value, size: Sequence[int]) -> Sliding:
    """The node's window, with any automatic padding worked out."""
    count, mode = call.operand(0).rank - 2, call["auto_pad"]

    def pair(numbers: Sequence[int], default: int) -> tuple[int, ...]:
        if len(numbers) not in (0, count):
            raise malformed(f"its window needs {count} of each number, and twice as many pads")
        return (default,) * (2 - len(numbers)) + tuple(numbers)

    if not size:
        raise malformed("it needs a kernel_shape")
    fields = {"size": pair(size, 1)} | {key: pair(call[key], 1) for key in ("strides", "dilations")}
    window = Sliding.parse(fields)
    if mode == "NOTSET":
        pads = pair(call["pads"][:count], 0) + pair(call["pads"][count:], 0)
        ceil = bool(call.node.attributes.get("ceil_mode"))
        return Sliding.parse({**fields, "pads": pads, "ceil": ceil})
    if mode == "VALID":
        return window
    totals = [
        max(0, (length - 1) // stride * stride + reach - length)
        for length, stride, reach in zip(
            image.shape[1:3], window.strides, window.reach, strict=True
        )
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return Sliding.parse({**fields, "pads": less + more if mode == "SAME_UPPER" else more + less})
