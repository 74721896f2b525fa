"""The requests that weights and models are likely to get, so that they can be prepared ahead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gemmserve.engine.api.operators import RUNNABLE
from gemmserve.engine.compile.form import Form, Purpose, split
from gemmserve.engine.importers.formats import open_model
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Shape
from gemmserve.kernels.cpu import default_float_mode

_LSTM_MEMBER = "input_to_forget_weights"


class Sample(NamedTuple):
    form: Form
    nbytes: int  # of the weights that it names
    is_likely: bool = True


def model_sample(record: Record, reference: str, limits: EngineSettings) -> Form | None:
    """An `infer` of one sample. None if the model's inputs do not tell its shapes."""
    with default_float_mode():
        inputs = open_model(record, limits).interface.sample
    return None if inputs is None else _form("infer", model=reference, inputs=inputs)


def weights_samples(record: Record) -> list[Sample]:
    """The likely ones first. They are guesses, so some may be invalid."""
    if lstm := record.members.get(_LSTM_MEMBER):
        step = TensorInfo((1, *lstm.info.shape[1:]), INT8, scale=2**-7)
        return [Sample(_form("qlstm", input=step, weights=record.name), record.nbytes)]
    samples: list[Sample] = []
    for key, member in record.members.items():
        info, name = member.info, f"{record.name}/{key}" if record.is_group else record.name
        if len(info.shape) == 2:
            samples += _products(info, name)
        elif len(info.shape) == 4:
            samples.append(Sample(_convolution(info, name), info.nbytes))
    return sorted(samples, key=lambda sample: not sample.is_likely)


def _products(weights: TensorInfo, name: str) -> Iterator[Sample]:
    """Scales lie along the output channel. Without a list of them, either axis may be that."""
    for transposed in (False, True) if weights.axis is None else (weights.axis == 0,):
        row = _input_for(weights, (1, weights.shape[transposed]))
        form = _form("gemm", a=row, b=name, transpose_b=transposed)
        yield Sample(form, weights.nbytes, is_likely=transposed == (weights.axis == 0))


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
    return split(RUNNABLE[operator], fields, Purpose.VALIDATE)[0]
