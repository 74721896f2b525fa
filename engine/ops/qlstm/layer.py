"""`qlstm`: a `Gemm` for the input's share of all gates at many steps, then an `Lstm`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts import blocks, convert
from gemmserve.engine.ops.parts.product import check_depth
from gemmserve.engine.ops.parts.rescale import derive_rescale, split_multiplier
from gemmserve.engine.ops.qlstm.fields import STATE_TYPES, QlstmFields
from gemmserve.engine.ops.qlstm.operands import (
    GATES,
    NORM,
    PEEPHOLE,
    Operands,
    is_shared,
    scale_of,
)
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, Buffer, Constant
from gemmserve.kernels.stage import IntegerStage, Rescale, Rule, type_range

_GATE_INPUTS_AT_ONCE = 8 << 20  # bytes


class Qlstm(QlstmFields):
    """An integer LSTM over a whole sequence. The states go in and come back with the request.

    The tensors present decide CIFG, peephole, projection and layer norm.
    """

    name = "qlstm"
    positional = ("input",)
    returns_dict = True
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "two steps of one cell": {
            "input": {"dtype": "int8", "data": [[[100]], [[-20]]], "scale": 0.01},
            "output_state_in": {"scale": 2**-7},
            "cell_state_in": {"scale": 2**-12},
            **{
                f"{source}_to_{gate}_weights": {"dtype": "int8", "data": [[weight]], "scale": 0.02}
                for source, weight in (("input", 60), ("recurrent", -30))
                for gate in GATES
            },
            **{f"{gate}_gate_bias": [0] for gate in GATES},
        }
    }

    def lower(self, builder: Builder) -> Lowered:
        layer = _Layer(self, builder)
        results = layer.emit()
        # A single step has its batch first, unless a fixed state has rows of its own.
        states = [name for name in STATE_TYPES if not is_shared(getattr(self, name))]
        by_rows = self.input.rank == 2 and not any(
            isinstance(getattr(self, name).buffer, Constant) for name in states
        )
        return Lowered(results, ("input", *states) if by_rows else ())


class _Layer(Operands):
    def emit(self) -> dict[str, Value]:
        """A long sequence runs in blocks of steps, since its gates' inputs dwarf its results."""
        builder, state, cell = self.builder, self.state, self.cell
        product, recurrence = self._input_product(), self._recurrence()
        length = self.input.info.size // (self.batch * self.features)
        nbytes = length * self.batch * len(self.gates) * self.cells * INT16.itemsize
        outputs = []
        for span in blocks.spans(builder, length, nbytes, _GATE_INPUTS_AT_ONCE):
            shape = (len(span), self.batch, len(self.gates), self.cells)
            gate_inputs = builder.allocate(INT16, shape)
            rows = self._quantized(blocks.cut(builder, self.input, -3, span))
            flat = gate_inputs.reshape(1, len(span) * self.batch, -1)
            builder.emit(product(input=rows.reshape(1, -1, self.features), output=flat))
            step = recurrence(
                gate_inputs=gate_inputs,
                output_state=state.buffer,
                cell_state=cell.buffer,
                output=builder.allocate(INT8, (len(span), self.batch, self.outputs)),
                output_state_out=builder.allocate(INT8, state.shape),
                cell_state_out=builder.allocate(INT16, cell.shape),
            )
            outputs.append(builder.emit(step))
            state = Value(step.output_state_out, state.info)
            cell = Value(step.cell_state_out, cell.info)
        info = reshaped(state.info, (*self.input.shape[:-1], self.outputs))
        output = Value(builder.concat(outputs, 0).reshape(*info.shape), info)
        return {"output": output, "output_state_out": state, "cell_state_out": cell}

    def _quantized(self, rows: Value) -> Buffer:
        """As the weights take them. Another layer's output need not have that very scale."""
        info = reshaped(self.input_info, rows.shape)
        if rows.info == info:
            return rows.buffer
        if rows.dtype != FLOAT32:
            rows = convert.dequantize(self.builder, rows)
        return convert.quantize(self.builder, rows.buffer, info, "input").buffer

    def _recurrence(self) -> Callable[..., steps.Lstm]:
        """The step, but for the buffers that each block has of its own."""
        state = self.state.info
        weights, scales = self._matrices("recurrent_to_{}_weights", state)
        low, high = _clip(self.request.cell_clip, self.cell.info, "cell_clip")
        return partial(
            steps.Lstm,
            weights=weights,
            rescale=self._to_gates("recurrent_to_{}_weights", scales, scale_of(state)),
            output_zero_point=int(state.zero_point),
            cell_exponent=self.cell_exponent,
            cell_low=low,
            cell_high=high,
            hidden_rescale=_rescale(
                2.0**-15, 2.0**-15, scale_of(self.hidden), "hidden_state_scale"
            ),
            hidden_zero_point=int(self.hidden.zero_point),
            peephole=self._peephole() if self.has_peephole else None,
            layer_norm=self._layer_norm() if self.has_norm else None,
            projection=self._projection() if self.has("projection_weights") else None,
        )

    def _joined(self, values: Sequence[Value]) -> tuple[Buffer, list[float]]:
        """The gates' tensors one after the other, and their scales."""
        buffer = self.builder.concat([value.buffer for value in values], 0)
        return buffer, [scale_of(value.info) for value in values]

    def _matrices(self, pattern: str, source: TensorInfo) -> tuple[Buffer, list[float]]:
        names, depth = self.names(pattern), source.shape[-1]
        matrices = [self.weights(name, INT8, (self.cells, depth)) for name in names]
        check_depth(depth, source, matrices[0].info, names[0])
        return self._joined(matrices)

    def _gate_biases(self, units: Sequence[float]) -> Buffer:
        pairs = zip(self.names("{}_gate_bias"), units, strict=True)
        return self.builder.concat([self.bias(name, self.cells, unit) for name, unit in pairs], 0)

    def _to_gates(
        self, pattern: str, scales: Sequence[float], other: float, repeat: int = 1
    ) -> Rescale:
        """From each gate's product to the scale of its sum."""
        parts = [
            _rescale(scale, other, gate_scale, f"{name}.scale")
            for name, scale, gate_scale in zip(
                self.names(pattern), scales, self.gate_scales, strict=True
            )
        ]
        multiplier = np.repeat([part.multiplier for part in parts], repeat)
        return Rescale(
            Rule.DOUBLE, multiplier, np.repeat([part.exponent for part in parts], repeat)
        )

    def _input_product(self) -> Callable[..., steps.Gemm]:
        source, pattern = self.input_info, "input_to_{}_weights"
        weights, scales = self._matrices(pattern, source)
        units = [scale * scale_of(source) for scale in scales]
        stage = IntegerStage(
            bias=None if self.has_norm else self._gate_biases(units),
            rescale=self._to_gates(pattern, scales, scale_of(source), repeat=self.cells),
            low=-32768,
            high=32767,
        )
        return partial(
            steps.Gemm,
            weights=weights.reshape(1, *weights.shape),
            transposed=True,
            input_zero_point=int(source.zero_point),
            stage=stage,
        )

    def _peephole(self) -> steps.Peephole:
        shape = (self.cells,)
        zeros = Value(  # the cell gate has no peephole
            self.builder.filled(INT16, shape, 0), TensorInfo(shape, INT16, self.gate_scales[1])
        )
        weights, scales = self._joined(
            [
                zeros if gate == "cell" else self.weights(PEEPHOLE.format(gate), INT16, shape)
                for gate in self.gates
            ]
        )
        rescale = self._to_gates(PEEPHOLE, scales, 2.0**self.cell_exponent)
        return steps.Peephole(weights=weights.reshape(-1, self.cells), rescale=rescale)

    def _layer_norm(self) -> steps.LayerNorm:
        names = self.names(NORM)
        weights, scales = self._joined([self.weights(name, INT16, (self.cells,)) for name in names])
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
        weights = self.weights(name, INT8, (self.outputs, self.cells))
        check_depth(self.cells, self.hidden, weights.info, name)
        scales, bias = (scale_of(weights.info), scale_of(self.hidden)), None
        if self.has("projection_bias"):
            bias = self.bias("projection_bias", self.outputs, math.prod(scales))
        low, high = _clip(self.request.projection_clip, state, "projection_clip")
        rescale = _rescale(*scales, scale_of(state), f"{name}.scale")
        return steps.Projection(
            weights=weights.buffer, bias=bias, rescale=rescale, low=low, high=high
        )


def _rescale(a: float, b: float, output: float, field: str) -> Rescale:
    return derive_rescale("double_f32", a, b, output, field)


def _clip(limit: float, info: TensorInfo, field: str) -> tuple[int, int]:
    """The least and the greatest raw value."""
    low, high = type_range(info.dtype)
    if not limit:
        return low, high
    with np.errstate(over="ignore", under="ignore"):
        bound = int(np.minimum(np.float32(limit) / np.float32(scale_of(info)), high))
    if not bound:
        raise invalid(
            field, f"is under one step of {scale_of(info):.7g}; raise it, or send 0 for none"
        )
    return -bound, bound
