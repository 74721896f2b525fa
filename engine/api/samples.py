"""The requests that stored weights are most likely meant for, so that they can be packed ahead."""

from __future__ import annotations

from typing import Any

from gemmserve.engine.compile.form import Form, Purpose, split
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Shape

_LSTM_MEMBER = "input_to_forget_weights"


def sample_forms(record: Record) -> list[tuple[Form, int]]:
    """Each with the bytes of weights that it names. They are guesses, so some may be invalid."""
    if lstm := record.members.get(_LSTM_MEMBER):
        step = TensorInfo((1, *lstm.info.shape[1:]), INT8, scale=2**-7)
        return [(_form("qlstm", input=step, weights=record.name), record.nbytes)]
    forms = []
    for key, member in record.members.items():
        info, name = member.info, f"{record.name}/{key}" if record.is_group else record.name
        if len(info.shape) == 2:
            transposed = info.axis == 0  # scales lie along the output channel
            row = _input_for(info, (1, info.shape[transposed]))
            forms.append((_form("gemm", a=row, b=name, transpose_b=transposed), info.nbytes))
        elif len(info.shape) == 4:
            forms.append((_convolution(info, name), info.nbytes))
    return forms


def _convolution(weights: TensorInfo, name: str) -> Form:
    """In the first layout that has square filters."""
    shape = weights.shape
    layouts = {"OIHW": shape[2:], "OHWI": shape[1:3], "HWIO": shape[:2]}
    layout = next((one for one, (height, width) in layouts.items() if height == width), "OIHW")
    image = _input_for(weights, (1, shape[layout.index("I")], *layouts[layout]))
    return _form("conv", input=image, weights=name, weights_layout=layout)


def _input_for(weights: TensorInfo, shape: Shape) -> TensorInfo:
    return TensorInfo(shape, FLOAT32 if weights.dtype == FLOAT32 else UINT8)


def _form(operator: str, **fields: Any) -> Form:
    return split(OPERATORS[operator], fields, Purpose.VALIDATE)[0]
