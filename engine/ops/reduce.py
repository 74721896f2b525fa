"""`reduce`: the row and column sums that quantized products are corrected with."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand, Operator, check_axis
from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import INT32
from gemmserve.kernels.stage import type_range


class Reduce(Operator):
    """Int32 sums of raw 8-bit values along one axis, times a multiplier."""

    name = "reduce"
    positional = ("input", "axis")
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "row sums": {"input": {"dtype": "uint8", "data": [[1, 2, 3], [250, 251, 252]]}, "axis": 1},
    }

    input: Operand = Field(description="uint8 or int8. Its quantization takes no part.")
    axis: int = Field(description="The axis to sum away.")
    multiplier: int = 1

    def lower(self, builder: Builder) -> Lowered:
        source = self.input
        if not is_8_bit(source.dtype):
            raise invalid("input.dtype", f"is {source.dtype}; use uint8 or int8")
        axis = check_axis(self.axis, source.rank)
        before, length, after = source.shape[:axis], source.shape[axis], source.shape[axis + 1 :]
        low, high = type_range(source.dtype)
        limit = (2**31 - 1) // (length * max(-low, high))
        if not limit:
            raise invalid(
                "input", f"has {length} values along axis {axis}, which could overflow int32"
            )
        if abs(self.multiplier) > limit:
            complaint = f"could overflow int32; for sums of {length} values it may be up to {limit}"
            raise invalid("multiplier", complaint)
        output = builder.allocate(INT32, before + after)
        outer, inner = math.prod(before), math.prod(after)
        builder.emit(
            steps.Reduce(
                input=source.buffer.reshape(outer, length, inner),
                multiplier=self.multiplier,
                output=output.reshape(outer, inner),
            )
        )
        result = Value(output, TensorInfo(output.shape, INT32))
        return Lowered({"output": result}, ("input",) if axis else ())
