"""The description of a stored model. Clients import it, so it stands on no device's code."""

from __future__ import annotations

from dataclasses import dataclass

from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.quantizer.report import CalibrationReport
from gemmserve.engine.text.card import TextCard
from gemmserve.kernels.buffers import Shape


@dataclass(frozen=True)
class StepInfo:
    step: str  # its kind, such as Conv
    node: str | None  # the last of the model's nodes that it computes
    shape: Shape  # of its result, as that lies in memory
    kernel: str


@dataclass(frozen=True)
class ModelInfo:
    name: str
    digest: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    batched: bool  # whether requests that differ only in their first axis can run as one
    # For one sample, on the device that would run it.
    device: str | None = None
    steps: tuple[StepInfo, ...] = ()
    text: TextCard | None = None  # of a text model, which has no inputs or outputs by name
    image: ImageCard | None = None  # of a model that takes images too
    calibration: CalibrationReport | None = None  # of a model that was quantized by `calibrate`
