"""`qlstm`: one `Gemm` for the input's share of all gates at all steps, then one `Lstm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.builder import Builder, Value
from gemmserve.engine.errors import invalid
from gemmserve.engine.functions.convert import quantize
from gemmserve.engine.functions.operator import Lowered
from gemmserve.engine.functions.product import check_depth
from gemmserve.engine.functions.qlstm_fields import STATE_TYPES, QlstmFields, conform
from gemmserve.engine.functions.rescale import derive_rescale, split_multiplier
from gemmserve.engine.tensor import TensorInfo, reshaped
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, Buffer, Constant, DType, Shape
from gemmserve.kernels.stage import IntegerStage, Rescale, Rule, type_range

_GATES = ("forget", "cell", "output", "input")  # in the order of steps.Lstm
_GATE_TENSORS = ("input_to_{}_weights", "recurrent_to_{}_weights", "{}_gate_bias")
_PEEPHOLE, _NORM = "cell_to_{}_weights", "{}_layer_norm_weights"
_ACTIVATION_SCALE = 2.0**-12  # of a gate's sum, where no layer norm follows


class Qlstm(QlstmFields):
    """An integer LSTM over a whole sequence. The states go in and come back with the request.

    The tensors present decide CIFG, peephole, projection and layer norm.
    """

    name: ClassVar[str] = "qlstm"
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "two steps of one cell": {
            "input": {"dtype": "int8", "data": [[[100]], [[-20]]], "scale": 0.01},
            "output_state_in": {"scale": 2**-7},
            "cell_state_in": {"scale": 2**-12},
            **{
                f"{source}_to_{gate}_weights": {"dtype": "int8", "data": [[weight]], "scale": 0.02}
                for source, weight in (("input", 60), ("recurrent", -30))
                for gate in _GATES
            },
            **{f"{gate}_gate_bias": [0] for gate in _GATES},
        }
    }

    def lower(self, builder: Builder) -> Lowered:
        layer = _Layer(self, builder)
        results = layer.emit()
        # A single step has its batch first, unless a fixed state has rows of its own.
        states = [name for name in STATE_TYPES if not _is_shared(getattr(self, name))]
        by_rows = self.input.rank == 2 and not any(
            isinstance(getattr(self, name).buffer, Constant) for name in states
        )
        return Lowered(results, ("input", *states) if by_rows else ())


class _Layer:
    """Checks each tensor as it takes it."""

    def __init__(self, request: Qlstm, builder: Builder) -> None:
        self.request, self.builder = request, builder
        coupled = not self._all_or_none([name.format("input") for name in _GATE_TENSORS])
        self.gates = _GATES[:3] if coupled else _GATES
        for name in (_PEEPHOLE.format("input"), _NORM.format("input")):
            if coupled and self._has(name):
                raise invalid(name, "needs an input gate; send its weights and bias, or drop this")
        self.has_norm = self._all_or_none(self._names(_NORM))
        self.has_peephole = self._all_or_none(
            [_PEEPHOLE.format(gate) for gate in self.gates if gate != "cell"]
        )
        if self._has("projection_bias"):
            self._all_or_none(["projection_bias", "projection_weights"])

        self.input = self._input()
        self.batch, self.features = self.input.shape[-2:]
        self.cells = self.outputs = self._rows("input_to_forget_weights")
        taken = request.input_to_forget_weights.shape[1]
        if request.weights and self.features != taken:
            raise invalid("input", f"has {self.features} features, but the weights take {taken}")
        builder.tabulate(len(self.gates) * self.cells)
        if self._has("projection_weights"):
            self.outputs = self._rows("projection_weights")
        self.state = self._state("output_state_in", self.outputs)
        self.cell = self._state("cell_state_in", self.cells)
        self.cell_exponent = _cell_exponent(self.cell.info)
        self.hidden = self._hidden()
        self.gate_scales = [self._gate_scale(gate) for gate in self.gates]

    def emit(self) -> dict[str, Value]:
        builder, state, cell = self.builder, self.state.info, self.cell.info
        output = reshaped(state, (*self.input.shape[:-1], self.outputs))
        gate_inputs = self._gate_inputs()
        weights, scales = self._matrices("recurrent_to_{}_weights", state)
        low, high = _clip(self.request.cell_clip, cell, "cell_clip")
        step = steps.Lstm(
            gate_inputs=gate_inputs,
            weights=weights,
            rescale=self._to_gates("recurrent_to_{}_weights", scales, _scale(state)),
            output_state=self.state.buffer,
            cell_state=self.cell.buffer,
            output_zero_point=int(state.zero_point),
            cell_exponent=self.cell_exponent,
            cell_low=low,
            cell_high=high,
            hidden_rescale=_rescale(2.0**-15, 2.0**-15, _scale(self.hidden), "hidden_state_scale"),
            hidden_zero_point=int(self.hidden.zero_point),
            peephole=self._peephole() if self.has_peephole else None,
            layer_norm=self._layer_norm() if self.has_norm else None,
            projection=self._projection() if self._has("projection_weights") else None,
            output=builder.allocate(INT8, output.shape).reshape(-1, self.batch, self.outputs),
            output_state_out=builder.allocate(INT8, state.shape),
            cell_state_out=builder.allocate(INT16, cell.shape),
        )
        builder.emit(step)
        return {
            "output": Value(step.output.reshape(*output.shape), output),
            "output_state_out": Value(step.output_state_out, state),
            "cell_state_out": Value(step.cell_state_out, cell),
        }

    def _has(self, name: str) -> bool:
        return getattr(self.request, name) is not None

    def _names(self, pattern: str) -> list[str]:
        return [pattern.format(gate) for gate in self.gates]

    def _all_or_none(self, names: list[str]) -> bool:
        given = [name for name in names if self._has(name)]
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

    def _input(self) -> Value:
        request, value = self.request, self.request.input
        if value.rank not in (2, 3):
            cure = "must be [batch, features] or [steps, batch, features]"
            raise invalid("input", f"has shape {list(value.shape)}, but {cure}")
        if request.input_scale is not None:
            expected = TensorInfo(value.shape, INT8, request.input_scale, request.input_zero_point)
            if value.dtype == FLOAT32:
                return quantize(self.builder, value.buffer, expected, "input")
            value = conform(value, expected, "input")
        elif value.dtype == FLOAT32:
            raise invalid(
                "input.dtype", "is float32; send int8, or an input_scale to quantize with"
            )
        elif request.input_zero_point is not None:
            self._all_or_none(["input_zero_point", "input_scale"])
        _check_quantized(value.info, INT8, "input")
        return value

    def _state(self, name: str, width: int) -> Value:
        value: Value = getattr(self.request, name)
        shape = self.batch, width
        _check_quantized(value.info, STATE_TYPES[name], name)
        if not (_is_shared(value) and value.shape[-1:] in ((), (width,))):
            _check_shape(value, shape, name)
        return Value(self.builder.broadcast(value.buffer, shape), reshaped(value.info, shape))

    def _hidden(self) -> TensorInfo:
        scale: ArrayLike | None = self.request.hidden_state_scale
        zero_point = self.request.hidden_state_zero_point
        if self._has("projection_weights"):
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

    def _weights(self, name: str, dtype: DType, shape: Shape) -> Value:
        value: Value = getattr(self.request, name)
        _check_quantized(value.info, dtype, name)
        _check_shape(value, shape, name)
        if value.info.zero_point:
            raise invalid(f"{name}.zero_point", "must be 0; an LSTM's weights are symmetric")
        return value

    def _bias(self, name: str, length: int, unit: float) -> Buffer:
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

    def _joined(self, values: Sequence[Value]) -> tuple[Buffer, list[float]]:
        """The gates' tensors one after the other, and their scales."""
        buffer = self.builder.concat([value.buffer for value in values], 0)
        return buffer, [_scale(value.info) for value in values]

    def _matrices(self, pattern: str, source: TensorInfo) -> tuple[Buffer, list[float]]:
        names, depth = self._names(pattern), source.shape[-1]
        matrices = [self._weights(name, INT8, (self.cells, depth)) for name in names]
        check_depth(depth, source, matrices[0].info, names[0])
        return self._joined(matrices)

    def _gate_biases(self, units: Sequence[float]) -> Buffer:
        pairs = zip(self._names("{}_gate_bias"), units, strict=True)
        return self.builder.concat([self._bias(name, self.cells, unit) for name, unit in pairs], 0)

    def _to_gates(
        self, pattern: str, scales: Sequence[float], other: float, repeat: int = 1
    ) -> Rescale:
        """From each gate's product to the scale of its sum."""
        parts = [
            _rescale(scale, other, gate_scale, f"{name}.scale")
            for name, scale, gate_scale in zip(
                self._names(pattern), scales, self.gate_scales, strict=True
            )
        ]
        multiplier = np.repeat([part.multiplier for part in parts], repeat)
        return Rescale(
            Rule.DOUBLE, multiplier, np.repeat([part.exponent for part in parts], repeat)
        )

    def _gate_inputs(self) -> Buffer:
        source, pattern = self.input.info, "input_to_{}_weights"
        weights, scales = self._matrices(pattern, source)
        units = [scale * _scale(source) for scale in scales]
        stage = IntegerStage(
            bias=None if self.has_norm else self._gate_biases(units),
            rescale=self._to_gates(pattern, scales, _scale(source), repeat=self.cells),
            low=-32768,
            high=32767,
        )
        step = steps.Gemm(
            input=self.input.buffer.reshape(1, -1, self.features),
            weights=weights.reshape(1, *weights.shape),
            transposed=True,
            input_zero_point=int(source.zero_point),
            stage=stage,
            output=self.builder.allocate(
                INT16, (1, source.size // self.features, weights.shape[0])
            ),
        )
        return self.builder.emit(step).reshape(-1, self.batch, len(self.gates), self.cells)

    def _peephole(self) -> steps.Peephole:
        shape = (self.cells,)
        blind = Value(
            self.builder.filled(INT16, shape, 0), TensorInfo(shape, INT16, self.gate_scales[1])
        )
        weights, scales = self._joined(
            [
                blind if gate == "cell" else self._weights(_PEEPHOLE.format(gate), INT16, shape)
                for gate in self.gates
            ]
        )
        rescale = self._to_gates(_PEEPHOLE, scales, 2.0**self.cell_exponent)
        return steps.Peephole(weights=weights.reshape(-1, self.cells), rescale=rescale)

    def _layer_norm(self) -> steps.LayerNorm:
        names = self._names(_NORM)
        weights, scales = self._joined(
            [self._weights(name, INT16, (self.cells,)) for name in names]
        )
        for name, scale in zip(names, scales, strict=True):
            if scale > 1e5:
                raise invalid(f"{name}.scale", "must be at most 1e5")
        multiplier, exponent = split_multiplier(np.array(scales))
        floor = np.array(scales, FLOAT32) * np.float32(10_000)
        return steps.LayerNorm(
            weights=weights.reshape(-1, self.cells),
            bias=self._gate_biases([scale / 1024 for scale in scales]).reshape(-1, self.cells),
            rescale=Rescale(Rule.DOUBLE, multiplier, exponent + 12),
            variance_floor=np.maximum(floor, 1).astype(INT32),
        )

    def _projection(self) -> steps.Projection:
        name, state = "projection_weights", self.state.info
        weights = self._weights(name, INT8, (self.outputs, self.cells))
        check_depth(self.cells, self.hidden, weights.info, name)
        scales, bias = (_scale(weights.info), _scale(self.hidden)), None
        if self._has("projection_bias"):
            bias = self._bias("projection_bias", self.outputs, math.prod(scales))
        low, high = _clip(self.request.projection_clip, state, "projection_clip")
        rescale = _rescale(*scales, _scale(state), f"{name}.scale")
        return steps.Projection(
            weights=weights.buffer, bias=bias, rescale=rescale, low=low, high=high
        )


def _is_shared(state: Value) -> bool:
    """Whether this is one fixed state that every row of the batch starts from."""
    return isinstance(state.buffer, Constant) and state.shape[:-1] in ((), (1,))


def _scale(info: TensorInfo) -> float:
    assert info.scale is not None
    return float(info.scale)


def _rescale(a: float, b: float, output: float, field: str) -> Rescale:
    return derive_rescale("double_f32", a, b, output, field)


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
    exact = math.log2(_scale(cell))
    if abs(exact - round(exact)) >= 1e-3 or not -15 <= round(exact) <= -9:
        raise invalid("cell_state_in.scale", "must be a power of two from 2^-15 to 2^-9")
    return round(exact)


def _clip(limit: float, info: TensorInfo, field: str) -> tuple[int, int]:
    """The least and the greatest raw value."""
    low, high = type_range(info.dtype)
    if not limit:
        return low, high
    with np.errstate(over="ignore", under="ignore"):
        bound = int(np.minimum(np.float32(limit) / np.float32(_scale(info)), high))
    if not bound:
        raise invalid(
            field, f"is under one step of {_scale(info):.7g}; raise it, or send 0 for none"
        )
    return -bound, bound
