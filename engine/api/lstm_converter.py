"""From a float LSTM, as PyTorch names its weights, to a group that `qlstm` runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.arrays import as_array
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.tensor import Tensor, quantized
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, Array

_GATES = ("input", "forget", "cell", "output")  # PyTorch's order
_CELL_HEADROOM = 2  # cells can go on growing after the calibration ends, and have bits to spare


def convert_lstm(
    weights: Mapping[str, ArrayLike], calibration: ArrayLike | Iterable[ArrayLike]
) -> dict[str, Tensor]:
    """Quantizes one layer of a `torch.nn.LSTM`, or an `LSTMCell`, for `weights.put`.

    `weights` is a state dict; keys that belong to other modules are ignored. `calibration` is
    typical input: [steps, batch, features], or a list of sequences that may lack the batch axis.
    Quantized tensors count by their real values, so it may be the `output` of the layer below.
    """
    model = _read_model(weights)
    inputs, hiddens, states, cells = _Range(), _Range(), _Range(), _Range()
    sequences = _sequences_in(calibration)
    for sequence in _read_sequences(sequences, model.from_input.shape[1]):
        inputs.include(sequence)
        state = np.zeros((sequence.shape[1], model.from_state.shape[1]))
        cell = np.zeros((sequence.shape[1], len(model.bias) // 4))
        for x in sequence:
            hidden, state, cell = model.advance(x, state, cell)
            hiddens.include(hidden)
            states.include(state)
            cells.include(cell)

    reach = max(-cells.low, cells.high, 1 / _CELL_HEADROOM) * _CELL_HEADROOM
    cell_scale = 2.0 ** (min(math.ceil(math.log2(reach)), 6) - 15)
    input_scale, input_zero = _shared_quantization(sequences) or inputs.quantization()
    state_scale, state_zero = states.quantization()
    group = {
        **_members("input", input_scale, input_zero),
        "output_state_in": Tensor(np.array(state_zero, INT8), state_scale, state_zero),
        "cell_state_in": Tensor(np.array(0, INT16), cell_scale),
    }
    by_gate = (np.split(part, 4) for part in (model.from_input, model.from_state, model.bias))
    for gate, from_input, from_state, bias in zip(_GATES, *by_gate, strict=True):
        # Coarse enough for the bias to fit int32.
        matrix = _symmetric(from_input, least_scale=np.abs(bias).max() / input_scale / 2**30)
        unit = input_scale * float(np.asarray(matrix.scale))
        group[f"input_to_{gate}_weights"] = matrix
        group[f"recurrent_to_{gate}_weights"] = _symmetric(from_state)
        group[f"{gate}_gate_bias"] = Tensor(np.rint(bias / unit).astype(INT32), unit)
    if model.projection is not None:
        group["projection_weights"] = _symmetric(model.projection)
        group |= _members("hidden_state", *hiddens.quantization())
    return group


@dataclass(frozen=True)
class _FloatLstm:
    from_input: Array
    from_state: Array
    bias: Array
    projection: Array | None

    def advance(self, x: Array, state: Array, cell: Array) -> tuple[Array, Array, Array]:
        """The hidden values, the output state and the cell state."""
        sums = x @ self.from_input.T + state @ self.from_state.T + self.bias
        admit, forget, candidate, emit = np.split(sums, 4, axis=1)
        cell = _sigmoid(forget) * cell + _sigmoid(admit) * np.tanh(candidate)
        hidden = _sigmoid(emit) * np.tanh(cell)
        return hidden, hidden if self.projection is None else hidden @ self.projection.T, cell


@dataclass
class _Range:
    """Of the values seen, and 0."""

    low: float = 0.0
    high: float = 0.0

    def include(self, values: Array) -> None:
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())

    def quantization(self) -> tuple[float, int]:
        scale = float(np.float32(max(self.high - self.low, 1e-6) / 255))
        return scale, round(-128 - self.low / scale)


def _members(prefix: str, scale: float, zero_point: int) -> dict[str, Tensor]:
    return {
        f"{prefix}_scale": Tensor(np.array(scale, FLOAT32)),
        f"{prefix}_zero_point": Tensor(np.array(zero_point, INT32)),
    }


def _shared_quantization(sequences: list[ArrayLike]) -> tuple[float, int] | None:
    """That of another layer's outputs, so that this layer takes them as they are."""
    found = set()
    for tensor in map(quantized, sequences):
        if tensor is None or tensor.dtype != INT8 or tensor.axis is not None:
            return None
        found.add((float(np.asarray(tensor.scale)), int(tensor.zero_point)))
    return found.pop() if len(found) == 1 else None


def _sigmoid(x: Array) -> Array:
    values: Array = (1 + np.tanh(x / 2)) / 2
    return values


def _symmetric(matrix: Array, least_scale: float = 0.0) -> Tensor:
    scale = np.float32(max(np.abs(matrix).max() / 127, least_scale, 1e-12))
    return Tensor(np.rint(matrix / scale).astype(INT8), scale)


def _real_values(values: ArrayLike, field: str) -> Array:
    if tensor := quantized(values):
        values = tensor.data if tensor.scale is None else tensor.dequantize()
    array = as_array(values, field)
    if array.dtype in DTYPES and array.dtype != FLOAT32:  # not the int64 of typed numbers
        complaint = f"is {array.dtype} without a scale"
        raise invalid(field, f"{complaint}; pass floats, or the quantized tensor with its scale")
    array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise invalid(field, "holds NaN or an infinity")
    return array


def _read_model(weights: Mapping[str, ArrayLike]) -> _FloatLstm:
    keys = weights if isinstance(weights, Mapping) else ()
    layers = [key for key in keys if "weight_ih" in key]
    if not layers:
        raise invalid("weights", "has no weight_ih_l0; pass the state_dict() of a torch.nn.LSTM")
    if len(layers) > 1:
        complaint = f"holds {layers[0]} and {layers[1]}; convert one layer and direction at a time"
        raise invalid("weights", complaint)

    def read(name: str, *shape: int | None) -> Array | None:
        """A length of None allows any."""
        if (key := layers[0].replace("weight_ih", name)) not in weights:
            return None
        array = _real_values(weights[key], key)
        fits = all(want in (None, got) for want, got in zip(shape, array.shape, strict=False))
        if array.ndim != len(shape) or not array.size or not fits:
            wanted = ", ".join(str(length or "any") for length in shape)
            raise invalid(key, f"has shape {list(array.shape)}, but must be [{wanted}]")
        return array

    from_input = read("weight_ih", None, None)
    assert from_input is not None
    rows = len(from_input)
    recurrent = read("weight_hh", None, None)
    three_gates = recurrent is not None and recurrent.shape == (rows, rows / 3)
    if three_gates and read("weight_hr", None, None) is None:
        raise invalid("weights", "has three gates, as a GRU does; only an LSTM can be converted")
    if rows % 4:
        raise invalid(layers[0], f"has {rows} rows, but must have as many for each of four gates")
    projection = read("weight_hr", None, rows // 4)
    from_state = read("weight_hh", rows, rows // 4 if projection is None else len(projection))
    if from_state is None:
        raise invalid(layers[0].replace("weight_ih", "weight_hh"), "is missing", "missing_field")
    biases = [bias for name in ("bias_ih", "bias_hh") if (bias := read(name, rows)) is not None]
    return _FloatLstm(from_input, from_state, sum(biases, np.zeros(rows)), projection)


def _sequences_in(calibration: Any) -> list[Any]:
    if isinstance(calibration, Mapping):
        raise invalid("calibration", 'is a dict; of the results of qlstm, pass ["output"]')
    if len(getattr(calibration, "shape", ())) == 2:
        cure = "pass one sequence as x[:, None], also to qlstm, for which two axes are one step"
        raise invalid("calibration", f"must be [steps, batch, features]; {cure}")
    return [calibration] if hasattr(calibration, "shape") else list(calibration)


def _read_sequences(given: list[ArrayLike], features: int) -> list[Array]:
    """Each as [steps, batch, features]."""
    sequences = [_real_values(sequence, "calibration") for sequence in given]
    if not sequences:
        raise invalid("calibration", "is empty; pass at least one sequence of typical input")
    for sequence in sequences:
        if sequence.ndim not in (2, 3) or sequence.shape[-1] != features or not sequence.size:
            wanted = f"[steps, {features}] or [steps, batch, {features}]"
            raise invalid("calibration", f"has a sequence of {list(sequence.shape)}, not {wanted}")
    return [sequence.reshape(len(sequence), -1, features) for sequence in sequences]
