"""ONNX Runtime's static quantizer, with each of the calibrations that it offers."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple

from gemmserve.kernels.buffers import Array

_IMAGES_AT_ONCE = 10  # it keeps every tensor of these in memory


class Calibration(NamedTuple):
    method: str
    options: dict[str, Any]


CALIBRATIONS = {
    "MinMax": Calibration("MinMax", {}),
    "MinMax, averaged": Calibration("MinMax", {"CalibMovingAverage": True}),
    "Entropy": Calibration("Entropy", {}),
    "Percentile 99.999": Calibration("Percentile", {"CalibPercentile": 99.999}),
    "Percentile 99.99": Calibration("Percentile", {"CalibPercentile": 99.99}),
    "Percentile 99.9": Calibration("Percentile", {"CalibPercentile": 99.9}),
}


def quantize(source: Path, path: Path, name: str, images: Array, how: Calibration) -> None:
    """As QDQ in uint8, with a scale for each channel, and with float32 results of `Gemm`."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __len__(self) -> int:
            return len(images)

        def set_range(self, start_index: int, end_index: int) -> None:
            self._feeds = ({name: image[None]} for image in images[start_index:end_index])

        def get_next(self) -> dict[str, Array] | None:
            return next(self._feeds, None)

    logging.disable(logging.WARNING)  # it remarks on much that does not matter here
    quantization.quantize_static(
        source,
        path,
        Images(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod[how.method],
        extra_options={
            "OpTypesToExcludeOutputQuantization": ["Gemm"],
            "CalibStridedMinMax": len(images) if how.method == "MinMax" else _IMAGES_AT_ONCE,
            **how.options,
        },
    )
    logging.disable(logging.NOTSET)
