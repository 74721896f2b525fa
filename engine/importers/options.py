"""What a model's owner may choose when it is imported."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from gemmserve.engine.errors import invalid

Precision = Literal["auto", "int8", "float32"]


@dataclass(frozen=True)
class ImportOptions:
    """All are for text models."""

    precision: Precision = "auto"
    truncate: bool = False  # cut long texts, unless a request says otherwise
    # Where the folder came from, if from the hub
    source: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.precision, str):
            object.__setattr__(self, "precision", self.precision.strip().lower())
        if self.precision not in get_args(Precision):
            raise invalid("precision", "must be auto, int8 or float32")
        if not isinstance(self.truncate, bool):
            raise invalid("truncate", "must be true or false")
