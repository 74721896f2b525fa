"""What calibration measured. It is stored with the model, so its digest covers it."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, ValidationError

from gemmserve.engine.errors import shorten
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.kernels.buffers import Array

REPORT = "calibration.json"  # a member

_LONGEST = 1 << 20


class CalibrationReport(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    calibrated_on: int  # inputs
    held_out: int  # inputs that had no say in it, on which all of the following was measured
    fidelity: float  # 1 less the squared error of the worst output, over that output's variance
    same_top_class: int | None  # inputs; only where the first output is rows of scores
    int8_layers: int
    kept_float: tuple[str, ...]
    worst_layers: tuple[tuple[str, float], ...]  # each with the error that it alone causes

    def __str__(self) -> str:
        agreeing = f", the same top class for {self.same_top_class}"
        layers = ", ".join(f"{shorten(name)} ({error:.1%})" for name, error in self.worst_layers)
        kept = f", in float32: {len(self.kept_float)}" if self.kept_float else ""
        return (
            f"Layers in int8: {self.int8_layers}{kept}, calibrated on {self.calibrated_on} inputs\n"
            f"On {self.held_out} held out: a fidelity of {self.fidelity:.4f}"
            f"{agreeing * (self.same_top_class is not None)}\n"
            f"Worst layers: {layers}"
        )


def parse_report(text: Array) -> CalibrationReport:
    try:
        return CalibrationReport.model_validate_json(text[:_LONGEST].tobytes() if text.ndim else "")
    except ValidationError:
        raise unsupported(f"the model's {REPORT} is damaged, or needs a later gemmserve") from None
