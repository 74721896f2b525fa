"""`concat`: joins tensors along an axis, requantizing them and centring smaller planes."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand, Operator, cased, check_axis
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.ops.parts.activation import bit_patterns
from gemmserve.engine.ops.parts.output import QuantizationField
from gemmserve.engine.ops.parts.rescale import round_away, saturated
from gemmserve.engine.ops.parts.window import Layout
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Shape
from gemmserve.kernels.stage import type_range


class Concat(Operator):
    """Joins tensors along an axis. Inputs whose quantization differs are requantized."""

    name = "concat"
    positional = ("inputs",)
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "differing scales": {
            "inputs": [
                {"dtype": "uint8", "data": [10], "scale": 1},
                {"dtype": "uint8", "data": [10], "scale": 2},
            ],
            "axis": 0,
            "output": {"scale": 2},
        },
        "a smaller plane, centred": {
            "inputs": [[[[[1, 2, 3], [4, 5, 6], [7, 8, 9]]]], [[[[10]]]]],
            "border": "zero",
        },
    }

    inputs: list[Operand] = Field(min_length=1)
    axis: int | None = Field(None, description="By default, the channels of `layout`.")
    layout: Layout = "NCHW"
    border: Annotated[Literal["acl", "zero"], cased(str.lower)] | None = Field(
        None,
        description="What surrounds a smaller plane: `acl` is a raw 0 of that input, requantized "
        "like the rest of it, and `zero` is real 0.",
    )
    output: QuantizationField | None = Field(
        None, description="By default as the first input, if its range holds the others."
    )

    def lower(self, builder: Builder) -> Lowered:
        self._check_inputs()
        axis = self._axis()
        shape = self._result_shape(axis)
        info = self._result_info(shape)
        self._check_scales(info)
        if self.output is None or (self.output.scale is None and info.dtype != FLOAT32):
            self._check_ranges(info)
        rows, parts, tables = math.prod(shape[:axis]), [], []
        for index, value in enumerate(self.inputs):
            centred = self._centre(builder, value, shape, axis)
            part, table = _requantize(builder, centred, info, f"inputs.{index}")
            parts.append(part.reshape(rows, -1))
            tables.append(table)
        output = builder.allocate(info.dtype, shape)
        flat = output.reshape(rows, -1)
        builder.emit(steps.Concat(inputs=tuple(parts), tables=tuple(tables), output=flat))
        by_rows = axis > 0 and 0 not in self._plane_axes(axis)
        return Lowered({"output": Value(output, info)}, ("inputs",) if by_rows else ())

    def _check_inputs(self) -> None:
        rank = self.inputs[0].rank
        for index, value in enumerate(self.inputs):
            if value.rank != rank:
                raise invalid(
                    f"inputs.{index}", f"has {value.rank} dimensions, but inputs.0 has {rank}"
                )
            if value.info.axis is not None:
                raise invalid(f"inputs.{index}.axis", "cannot be used; give each input one scale")

    def _axis(self) -> int:
        rank = self.inputs[0].rank
        if self.axis is not None:
            return check_axis(self.axis, rank)
        if rank not in (3, 4):
            complaint = f"is missing; inputs of {rank} dimensions have no channels to default to"
            raise invalid("axis", complaint, "missing_field")
        return self.layout.index("C") - (4 - rank)

    def _plane_axes(self, axis: int) -> tuple[int, ...]:
        """The height and width of images, with or without a batch, joined along their channels."""
        missing = 4 - self.inputs[0].rank
        if missing not in (0, 1) or axis != self.layout.index("C") - missing:
            return ()
        return self.layout.index("H") - missing, self.layout.index("W") - missing

    def _result_shape(self, axis: int) -> Shape:
        lengths = list(zip(*(value.shape for value in self.inputs), strict=True))
        shape = tuple(sum(each) if i == axis else max(each) for i, each in enumerate(lengths))
        for index, value in enumerate(self.inputs):
            for other, length in enumerate(value.shape):
                if other == axis or length == shape[other]:
                    continue
                complaint = f"has {length} along axis {other}, but another input has {shape[other]}"
                if other not in self._plane_axes(axis):
                    raise invalid(f"inputs.{index}", f"{complaint}; check axis and layout")
                if (shape[other] - length) % 2:
                    raise invalid(
                        f"inputs.{index}", f"{complaint}; only an even difference can be centred"
                    )
                if self.border is None:
                    cure = "is missing; planes of unequal size need acl (raw 0) or zero (real 0)"
                    raise invalid("border", cure, "missing_field")
        return shape

    def _result_info(self, shape: Shape) -> TensorInfo:
        first = self.inputs[0].info
        if self.output is None:
            return reshaped(first, shape)
        info = self.output.describe(shape, first.dtype, "output")
        if info.axis is not None:
            raise invalid("output.axis", "cannot be used; give the output one scale")
        unstated = self.output.scale is None and self.output.zero_point is None
        return reshaped(first, shape) if unstated and info.dtype == first.dtype else info

    def _check_scales(self, output: TensorInfo) -> None:
        """Raw integers can only be copied."""
        source = "output" if self.output else "inputs.0"
        for index, value in enumerate(self.inputs):
            if value.info == reshaped(output, value.shape):
                continue
            for name, info in ((f"inputs.{index}", value.info), (source, output)):
                if info.dtype != FLOAT32 and info.scale is None:
                    complaint = "is missing; inputs of differing types or quantization need scales"
                    raise invalid(f"{name}.scale", complaint, "missing_field")

    def _check_ranges(self, default: TensorInfo) -> None:
        """A quantization that nobody asked for must not clamp."""
        for index, value in enumerate(self.inputs):
            if not _holds(default, value.info):
                raise invalid(
                    "output",
                    f"is missing, and the range of inputs.0 does not hold that of inputs.{index}; "
                    "give a scale and zero point that hold what you need, or float32",
                    "missing_field",
                )

    def _centre(self, builder: Builder, value: Value, shape: Shape, axis: int) -> Value:
        buffer, fill = value.buffer, 0 if self.border == "acl" else int(value.info.zero_point)
        for other in self._plane_axes(axis):
            if margin := (shape[other] - buffer.shape[other]) // 2:
                strip = (*buffer.shape[:other], margin, *buffer.shape[other + 1 :])
                border = builder.filled(buffer.dtype, strip, fill)
                buffer = builder.concat([border, buffer, border], other)
        return Value(buffer, reshaped(value.info, buffer.shape))


def _holds(target: TensorInfo, source: TensorInfo) -> bool:
    """Whether every value of `source` rounds to one of `target` without being clamped."""
    if target.dtype == FLOAT32 or source == reshaped(target, source.shape):
        return True
    if source.dtype == FLOAT32:
        return False
    assert source.scale is not None and target.scale is not None
    reals = (np.array(type_range(source.dtype), float) - source.zero_point) * float(source.scale)
    least, greatest = round_away(reals / float(target.scale)) + target.zero_point
    low, high = type_range(target.dtype)
    return bool(low <= least and greatest <= high)


def _requantize(
    builder: Builder, value: Value, output: TensorInfo, field: str
) -> tuple[Buffer, Array | None]:
    """The buffer to join, and the table that it goes through on the way, if any."""
    source, target = value.info, reshaped(output, value.shape)
    if source == target:
        return value.buffer, None
    if is_8_bit(source.dtype) and is_8_bit(target.dtype):
        return value.buffer, _table(source, target)
    if source.dtype != FLOAT32:
        value = convert.dequantize(builder, value)
    if target.dtype != FLOAT32:
        value = convert.quantize(builder, value.buffer, target, field, ties_away=True)
    return value.buffer, None


def _table(source: TensorInfo, target: TensorInfo) -> Array:
    assert source.scale is not None and target.scale is not None
    centred = bit_patterns(source.dtype).astype(FLOAT32) - np.float32(source.zero_point)
    with np.errstate(over="ignore", under="ignore"):
        levels = round_away(centred * source.scale / target.scale) + target.zero_point
    return saturated(levels, target.dtype)
