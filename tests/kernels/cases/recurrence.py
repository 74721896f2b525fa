"""The integer LSTM, in all 16 variants."""

import math

import numpy as np

from gemmserve.kernels.buffers import INT8, INT16, INT32, Buffer
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.reference.lstm import CELL
from gemmserve.kernels.stage import Rule
from gemmserve.kernels.steps import LayerNorm, Lstm, Peephole, Projection
from tests.kernels.cases.draw import family


def lstm_step(draw, length, batch, cells, outputs):
    """Most cases keep the gates in their sensitive range. Wild ones saturate everything."""
    wild = draw.chance(0.3)
    style = None if wild else draw.pick("gaussian", "uniform")
    gates = draw.pick(3, 4)

    def rescale(count, near):
        if wild:
            return draw.rescale(count, near, Rule.DOUBLE)
        return rescale_by(Rule.DOUBLE, draw.real(near / 2, near * 2, count))

    peephole = layer_norm = projection = None
    if draw.chance():
        weights = draw.integers(INT16, (gates, cells), style)
        weights[CELL] = 0
        peephole = Peephole(weights=draw.parameter(weights), rescale=rescale(gates, 3e-5))
    if draw.chance():
        layer_norm = LayerNorm(
            weights=draw.parameter(draw.integers(INT16, (gates, cells), style)),
            bias=draw.parameter(draw.bias(gates * cells, 4e6).reshape(gates, cells)),
            rescale=rescale(gates, 0.3),
            variance_floor=draw.rng.choice([1, 1, 2, 3, 777, 2**29 + 5], gates).astype(INT32),
        )
    if draw.chance():
        low, high = draw.limits(INT8)
        projection = Projection(
            weights=draw.operand(draw.integers(INT8, (outputs, cells), style), constant=0.7),
            bias=draw.parameter(draw.bias(outputs, 3000)) if draw.chance() else None,
            rescale=rescale(1, 0.02 / math.sqrt(cells)),
            low=low,
            high=high,
        )
    else:
        outputs = cells

    gate_inputs = draw.integers(INT16, (length, batch, gates, cells), style)
    recurrent = rescale(gates, 1 / math.sqrt(outputs))
    if draw.chance(0.15):  # nearly level rows, whose variance is about 0
        gate_inputs = (gate_inputs >> 15) + INT16.type(draw.pick(0, 0, 30_000))
        recurrent = rescale(gates, 1e-9)
    cell_low, cell_high = draw.pick((-32768, 32767), (-(clip := draw.between(1, 9000)), clip))
    return Lstm(
        gate_inputs=draw.input(gate_inputs),
        weights=draw.operand(draw.integers(INT8, (gates * cells, outputs), style), constant=0.7),
        rescale=recurrent,
        output_state=draw.operand(draw.integers(INT8, (batch, outputs), style), constant=0.3),
        cell_state=draw.operand(draw.integers(INT16, (batch, cells), style), constant=0.3),
        output_zero_point=draw.zero_point(INT8),
        cell_exponent=draw.between(-15, -9),
        cell_low=cell_low,
        cell_high=cell_high,
        hidden_rescale=rescale(1, 2**-23),
        hidden_zero_point=draw.zero_point(INT8) // (1 if wild else 4),
        peephole=peephole,
        layer_norm=layer_norm,
        projection=projection,
        output=Buffer(INT8, (length, batch, outputs)),
        output_state_out=Buffer(INT8, (batch, outputs)),
        cell_state_out=Buffer(INT16, (batch, cells)),
    )


@family(80)
def lstm(draw):
    return lstm_step(draw, draw.between(1, 4), draw.length(7), draw.length(70), draw.length(70))


@family(6)
def lstm_large(draw):
    batch = draw.pick(1, 2, draw.many(16, 20))
    return lstm_step(draw, 3, batch, draw.pick(256, draw.between(257, 530)), draw.between(100, 300))


@family(7)
def lstm_activations_large(draw):
    """Every int16 goes into each gate, and the cell state shows the activations almost whole."""
    batch, cells = 2048, 32
    every = np.arange(-32768, 32768, dtype=INT16).reshape(batch, cells)
    gates = np.stack([every, np.roll(every, draw.between(0, 65535)), every[::-1]], axis=1)
    nothing = rescale_by(Rule.DOUBLE, [1e-12] * 3)
    state = Buffer(INT8, (batch, cells))
    return Lstm(
        gate_inputs=draw.input(gates[None]),
        weights=draw.parameter(np.zeros((3 * cells, cells), INT8)),
        rescale=nothing,
        output_state=draw.input(np.zeros(state.shape, INT8)),
        cell_state=draw.input(draw.integers(INT16, (batch, cells), "uniform")),
        output_zero_point=0,
        cell_exponent=-15 + draw.index % 7,
        cell_low=-32768,
        cell_high=32767,
        hidden_rescale=rescale_by(Rule.DOUBLE, 2**-23),
        hidden_zero_point=0,
        output=Buffer(INT8, (1, batch, cells)),
        output_state_out=state,
        cell_state_out=Buffer(INT16, (batch, cells)),
    )
