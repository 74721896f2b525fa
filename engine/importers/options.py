"""What a model's owner may choose when it is imported."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from gemmserve.engine.errors import invalid, unknown_field

Precision = Literal["auto", "int8", "float32"]
File = str | os.PathLike[str]
Size = int | str | Sequence[int]  # 224, "224x320" or (224, 320): a height and a width
Numbers = float | str | Sequence[float]  # one for all channels, or one for each

IMAGE_OPTIONS = (
    *("labels", "preprocessor", "resize", "crop", "interpolation"),
    *("channels", "rescale", "mean", "std"),
)


class ImportFields(TypedDict, total=False):
    """The keywords of `put`, and the flags of `push`."""

    precision: Precision
    truncate: bool
    labels: File | Sequence[str] | None
    preprocessor: File | None
    resize: Size | None
    crop: Size | None
    interpolation: str | None
    channels: str | None
    rescale: float | str | None
    mean: Numbers | None
    std: Numbers | None


@dataclass(frozen=True)
class ImportOptions:
    precision: Precision = "auto"  # of a hub model
    truncate: bool = False  # cut long texts, unless a request says otherwise
    # For images. image_options.py reads and checks them
    labels: File | Sequence[str] | None = None
    preprocessor: File | None = None
    resize: Size | None = None
    crop: Size | None = None
    interpolation: str | None = None
    channels: str | None = None
    rescale: float | str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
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

    @classmethod
    def of(cls, fields: ImportFields) -> ImportOptions:
        for name in fields:
            if name not in ImportFields.__annotations__:
                raise unknown_field(name, ImportFields.__annotations__)
        return cls(**fields)

    def given(self, names: Iterable[str]) -> list[str]:
        """Those of these options that do not have their defaults."""
        triples = ((name, getattr(self, name), getattr(ImportOptions, name)) for name in names)
        return [
            name
            for name, value, default in triples
            if value is not default and (default is None or value != default)
        ]
