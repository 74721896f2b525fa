"""Checks the tensors of `qlstm` against each other, and finds the variant that they make."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import conform
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.qlstm.fields import STATE_TYPES, QlstmFields
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Buffer, Constant, DType, Shape

GATES = ("forget", "cell", "output", "input")  # in the order of steps.Lstm
_GATE_TENSORS = ("input_to_{}_weights", "recurrent_to_{}_weights", "{}_gate_bias")
PEEPHOLE, NORM = "cell_to_{}_weights", "{}_layer_norm_weights"
_ACTIVATION_SCALE = 2.0**-12  # of a gate's sum, where no layer norm follows


class Operands:
    """Input and states are checked at once, and each of the weights when it is taken."""

    def __init__(self, request: QlstmFields, builder: Builder) -> None:
        self.request, self.builder = request, builder
        coupled = not self._all_or_none([name.format("input") for name in _GATE_TENSORS])
        self.gates = GATES[:3] if coupled else GATES
        for name in (PEEPHOLE.format("input"), NORM.format("input")):
            if coupled and self.has(name):
                raise invalid(name, "needs an input gate; send its weights and bias, or drop this")
        self.has_norm = self._all_or_none(self.names(NORM))
        self.has_peephole = self._all_or_none(
            [PEEPHOLE.format(gate) for gate in self.gates if gate != "cell"]
        )
        if self.has("projection_bias"):
            self._all_or_none(["projection_bias", "projection_weights"])

        self.input, self.input_info = self._input()
        self.batch, self.features = self.input.shape[-2:]
        self.cells = self.outputs = self._rows("input_to_forget_weights")
        taken = request.input_to_forget_weights.shape[1]
        if request.weights and self.features != taken:
            raise invalid("input", f"has {self.features} features, but the weights take {taken}")
        builder.reserve_scales(len(self.gates) * self.cells)
        if self.has("projection_weights"):
            self.outputs = self._rows("projection_weights")
        self.state = self._state("output_state_in", self.outputs)
        self.cell = self._state("cell_state_in", self.cells)
        self.cell_exponent = _cell_exponent(self.cell.info)
        self.hidden = self._hidden()
        self.gate_scales = [self._gate_scale(gate) for gate in self.gates]

    def has(self, name: str) -> bool:
        return getattr(self.request, name) is not None

    def names(self, pattern: str) -> list[str]:
        return [pattern.format(gate) for gate in self.gates]

    def _all_or_none(self, names: list[str]) -> bool:
        given = [name for name in names if self.has(name)]
        for name in names:
            if given and name not in given:
                complaint = f"is missing, but {given[0]} is here; send all of a set or none"
                raise invalid(name, complaint, "missing_field")
        return bool(given)

    def _rows(self, name: str) -> int:
        matrix: Value = getattr(self.request, name)
        if matrix.rank != 2:
            raise invalid(name, f"has shape {list(matrix.shape)}, but must be a matrix")
        return matrix.shape[0]

    def _input(self) -> tuple[Value, TensorInfo]:
        """The input as it came, and as the weights take it."""
        request, value = self.request, self.request.input
        if value.rank not in (2, 3):
            cure = "must be [batch, features] or [steps, batch, features]"
            raise invalid("input", f"has shape {list(value.shape)}, but {cure}")
        if request.input_scale is not None:
            expected = TensorInfo(value.shape, INT8, request.input_scale, request.input_zero_point)
            if value.dtype == FLOAT32 or value.info.scale is not None:
                return value, expected
            value = conform(value, expected, "input")
        elif value.dtype == FLOAT32:
            raise invalid(
                "input.dtype", "is float32; send int8, or an input_scale to quantize with"
            )
        elif request.input_zero_point is not None:
            self._all_or_none(["input_zero_point", "input_scale"])
        _check_quantized(value.info, INT8, "input")
        return value, value.info

    def _state(self, name: str, width: int) -> Value:
        value: Value = getattr(self.request, name)
        shape = self.batch, width
        _check_quantized(value.info, STATE_TYPES[name], name)
        if not (is_shared(value) and value.shape[-1:] in ((), (width,))):
            _check_shape(value, shape, name)
        return Value(self.builder.broadcast(value.buffer, shape), reshaped(value.info, shape))

    def _hidden(self) -> TensorInfo:
        scale: ArrayLike | None = self.request.hidden_state_scale
        zero_point = self.request.hidden_state_zero_point
        if self.has("projection_weights"):
            self._all_or_none(["projection_weights", "hidden_state_scale"])
        else:
            scale = scale or self.state.info.scale
            zero_point = int(self.state.info.zero_point) if zero_point is None else zero_point
        return TensorInfo((self.batch, self.cells), INT8, scale, zero_point)

    def _gate_scale(self, gate: str) -> float:
        if not self.has_norm:
            return _ACTIVATION_SCALE
        scale: float | None = getattr(self.request, name := f"{gate}_intermediate_scale")
        if scale is None:
            raise invalid(name, "is missing; layer norm needs it", "missing_field")
        return scale

    def weights(self, name: str, dtype: DType, shape: Shape) -> Value:
        value: Value = getattr(self.request, name)
        _check_quantized(value.info, dtype, name)
        _check_shape(value, shape, name)
        if value.info.zero_point:
            raise invalid(f"{name}.zero_point", "must be 0; an LSTM's weights are symmetric")
        return value

    def bias(self, name: str, length: int, unit: float) -> Buffer:
        value = self.builder.as_type(getattr(self.request, name), INT32, name)
        if value.dtype != INT32:
            raise invalid(f"{name}.dtype", f"is {value.dtype}; send int32 in units of {unit:.7g}")
        _check_shape(value, (length,), name)
        if np.any(value.info.zero_point):
            raise invalid(f"{name}.zero_point", "must be 0")
        stated = value.info.scale
        if stated is not None and not np.allclose(stated, unit, rtol=1e-5, atol=0):
            raise invalid(f"{name}.scale", f"must be {unit:.7g}, given the other scales")
        return value.buffer


def is_shared(state: Value) -> bool:
    """Whether this is one fixed state that every row of the batch starts from."""
    return isinstance(state.buffer, Constant) and state.shape[:-1] in ((), (1,))


def scale_of(info: TensorInfo) -> float:
    assert info.scale is not None
    return float(info.scale)


def _check_quantized(info: TensorInfo, dtype: DType, field: str) -> None:
    if info.dtype != dtype:
        raise invalid(f"{field}.dtype", f"is {info.dtype}, but must be {dtype}")
    if info.scale is None:
        raise invalid(f"{field}.scale", "is missing", "missing_field")
    if info.axis is not None:
        raise invalid(f"{field}.axis", "must be left out; qlstm takes one scale for each tensor")


def _check_shape(value: Value, shape: Shape, field: str) -> None:
    if value.shape != shape:
        cure = "; transpose it?" if value.shape[::-1] == shape else ""
        raise invalid(field, f"has shape {list(value.shape)}, but must be {list(shape)}{cure}")


def _cell_exponent(cell: TensorInfo) -> int:
    if cell.zero_point:
        raise invalid("cell_state_in.zero_point", "must be 0")
    exact = math.log2(scale_of(cell))
    if abs(exact - round(exact)) >= 1e-3 or not -15 <= round(exact) <= -9:
        raise invalid("cell_state_in.scale", "must be a power of two from 2^-15 to 2^-9")
    return round(exact)
