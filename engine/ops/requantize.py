"""`requantize`: the output stage alone, and quantizing and dequantizing."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand, check_axis
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.ops.parts.activation import NONE
from gemmserve.engine.ops.parts.bias import bias_buffer, typed_bias
from gemmserve.engine.ops.parts.output import Epilogue, StagedOperator
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer, Shape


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
        None, description="Along `axis`: int32 in the input's units, or float32 in real ones."
    )
    axis: int | None = Field(
        None,
        description="Of the bias and the multipliers. By default that of the input's scales, or "
        "else the last.",
    )

    def lower(self, builder: Builder) -> Lowered:
        source = self.input
        if source.dtype != FLOAT32 and "output" not in self.model_fields_set:
            raise invalid("output", "is missing; say what to convert to", "missing_field")
        epilogue = self.epilogue(source.shape, FLOAT32)
        if source.dtype == FLOAT32 and epilogue.is_raw:
            raise invalid("output.scale", "is missing; quantizing needs one", "missing_field")
        unitless = epilogue.is_raw or epilogue.given
        if source.dtype != FLOAT32 and source.info.scale is None and not unitless:
            complaint = "is missing; only an int32 result can do without it"
            raise invalid("input.scale", complaint, "missing_field")
        spread = self._bias(builder, epilogue)
        bias = spread and spread.reshape(-1)
        real_bias = bias if bias is not None and bias.dtype == FLOAT32 else None
        epilogue.check_multipliers(source.dtype != FLOAT32 and not real_bias)
        if real_bias or FLOAT32 in (source.dtype, epilogue.staged.dtype):
            if source.dtype != FLOAT32:
                source = convert.dequantize(builder, source, None if real_bias else bias)
            shifted = convert.add_and_clamp(builder, source, real_bias, NONE)
            output = convert.from_floats(builder, shifted, epilogue, "input")
        else:
            output = self._among_integers(builder, bias, epilogue)
        spanned = 0 if spread is None else len(spread.shape)
        by_rows = source.rank > spanned and 0 not in (output.info.axis, self._list_axis(epilogue))
        return Lowered({"output": output}, ("input",) if by_rows else ())

    def _bias(self, builder: Builder, epilogue: Epilogue) -> Buffer | None:
        """Spread over the axes after its own, since steps add it along the last."""
        bias = typed_bias(builder, self.bias, self.input.dtype != FLOAT32, epilogue)
        if bias is None:
            if self.axis is not None and not epilogue.given:
                complaint = "goes with a bias or multipliers; a list of scales has output.axis"
                raise invalid("axis", complaint)
            return None
        info, shape = self.input.info, self.input.shape or (1,)
        axis = self._channel_axis(shape, bias.info.size)
        unit = None
        if info.scale is not None:
            unit = np.moveaxis(np.atleast_1d(along_axis(info, info.scale)), axis, -1)
        buffer = bias_buffer(bias, shape[axis], unit)
        assert buffer is not None
        column = buffer.reshape(-1, *[1] * len(shape[axis + 1 :]))
        return builder.broadcast(column, shape[axis:])

    def _list_axis(self, epilogue: Epilogue) -> int | None:
        """That of the multipliers and shifts, if either is a list."""
        length = max(values.size for values in epilogue.given) if epilogue.given else 1
        return self._channel_axis(self.input.shape or (1,), length) if length > 1 else None

    def _channel_axis(self, shape: Shape, length: int) -> int:
        if self.axis is not None:
            return check_axis(self.axis, len(shape))
        own, last = self.input.info.axis, len(shape) - 1
        if own is not None and own != last - 1:
            return own
        # Scales along the last axis but one may be those of gemm's rows, whose bias goes along the
        # columns. Images with one scale may have their channels first or last.
        other = 1 if own is None and len(shape) == 4 else own
        if other is None or shape[other] != length or length == shape[last] == 1:
            return last
        if shape[last] == length:
            complaint = f"is missing, and the channels fit both axis {other} and axis {last}"
            raise invalid("axis", f"{complaint}; name the one of the channels", "missing_field")
        return other

    def _among_integers(self, builder: Builder, bias: Buffer | None, epilogue: Epilogue) -> Value:
        source, info = self.input, self.input.info
        one = np.ones((), FLOAT32)
        scales = None if info.scale is None else (along_axis(info, info.scale), one)
        axis = self._list_axis(epilogue) or 0
        result = convert.rescale(builder, source, scales, epilogue, bias, axis)
        if epilogue.is_raw:  # still in the input's units
            return Value(result.buffer, TensorInfo(info.shape, INT32, info.scale, axis=info.axis))
        return epilogue.apply_curve(builder, result)
