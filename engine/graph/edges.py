"""Between the types of a model's inputs and outputs, and those in which devices hold them."""

from __future__ import annotations

import math

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.terms import Term, equal, require, where
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.tensors.dtypes import HELD_AS, UINT16
from gemmserve.engine.tensors.tensor import widened
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT32, DType

_PAST_FLOAT16 = 65520.0  # the least that rounds to infinity


def entering(builder: Builder, name: str, value: Value, dtype: DType) -> View:
    """An input that the model declares as `dtype`."""
    if dtype == UINT16:
        x, complaint = Term.of(value.buffer), "holds a value outside uint16's range of 0 to 65535"
        checked = require(x, equal(x >> 16, 0), f"inputs.{name}", complaint)
        value = Value(builder.compute(checked, INT32), value.info)
    return View.of(value, dtype=FLOAT32 if dtype == FLOAT16 else dtype)


def leaving(builder: Builder, view: View, declared: DType) -> Value:
    """A result, whose description has the type that the host then converts it to."""
    buffer, dtype = view.value.buffer, view.dtype
    if (dtype, declared) == (FLOAT32, FLOAT16):  # NumPy would warn of an overflow
        x, dtype = Term.of(buffer), FLOAT16
        buffer = builder.compute(where(abs(x) < _PAST_FLOAT16, x, x * math.inf), FLOAT32)
    elif dtype not in HELD_AS:
        return view.value
    return Value(buffer, widened(bare(buffer).info, dtype))
