"""`requantize`: the output stage alone, and quantizing and dequantizing."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.ops.parts.activation import NONE
from gemmserve.engine.ops.parts.output import StagedOperator, Target
from gemmserve.engine.ops.parts.product import read_bias
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, Buffer


class Requantize(StagedOperator):
    """Converts a tensor of any type to any other, with a bias and an activation on the way."""

    name = "requantize"
    positional = ("input",)
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "quantize": {
            "input": [[-1.0, 0.0, 0.26, 4.0]],
            "output": {"dtype": "uint8", "scale": 0.02, "zero_point": 128},
        },
        "accumulators to 8 bits": {
            "input": {"dtype": "int32", "data": [[1000, -2500]], "scale": 0.002},
            "bias": [24, 0],
            "output": {"dtype": "int8", "scale": 0.05},
        },
        "dequantize": {
            "input": {"dtype": "uint8", "data": [78, 141], "scale": 0.02, "zero_point": 128},
            "output": {"dtype": "float32"},
        },
    }

    input: Operand
    bias: Operand | None = Field(
        None,
        description="Along the last axis: int32 in the input's units, or float32 in real ones.",
    )

    def lower(self, builder: Builder) -> Lowered:
        source = self.input
        if source.dtype != FLOAT32 and "output" not in self.model_fields_set:
            raise invalid("output", "is missing; say what to convert to", "missing_field")
        target = self.target(source.shape, FLOAT32)
        scale = None if source.info.scale is None else along_axis(source.info, source.info.scale)
        bias = read_bias(
            builder, self.bias, (source.shape or (1,))[-1], scale, self._bias_types(target)
        )
        if source.dtype == FLOAT32:
            staged = self._from_floats(builder, bias, target)
        else:
            staged = self._from_integers(builder, scale, bias, target)
        output = target.apply_curve(builder, staged)
        by_rows = source.rank > (bias is not None) and output.info.axis != 0
        return Lowered({"output": output}, ("input",) if by_rows else ())

    def _bias_types(self, target: Target) -> list[np.dtype[Any]]:
        if self.input.dtype == FLOAT32:
            return [FLOAT32]
        return [FLOAT32, INT32] if target.staged.dtype == FLOAT32 else [INT32]

    def _from_floats(self, builder: Builder, bias: Buffer | None, target: Target) -> Value:
        if target.staged.dtype == FLOAT32:
            return convert.adjust(builder, self.input, bias, target.activation)
        if target.is_raw:
            raise invalid("output.scale", "is missing; quantizing needs one", "missing_field")
        shifted = convert.adjust(builder, self.input, bias, NONE)
        return convert.quantize(builder, shifted.buffer, target.staged, "input", target.activation)

    def _from_integers(
        self, builder: Builder, scale: Array | None, bias: Buffer | None, target: Target
    ) -> Value:
        source = self.input
        if scale is None and not target.is_raw:
            complaint = "is missing; only an int32 result can do without it"
            raise invalid("input.scale", complaint, "missing_field")
        if target.staged.dtype == FLOAT32:
            whole = bias is not None and bias.dtype == INT32
            floats = convert.dequantize(builder, source, bias if whole else None)
            return convert.adjust(builder, floats, None if whole else bias, target.activation)
        scales = None if scale is None else (scale, np.ones((), FLOAT32))
        result = convert.rescale(builder, source, scales, target, bias)
        if target.is_raw:  # still in the input's units
            info = TensorInfo(source.shape, INT32, source.info.scale, axis=source.info.axis)
            return Value(result.buffer, info)
        return result
