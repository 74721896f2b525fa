"""What a model's owner may choose when it is imported."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypedDict, get_args

from gemmserve.engine.errors import GemmserveError, invalid, shorten, unknown_field

if TYPE_CHECKING:
    from gemmserve.engine.fidelity.samples import Samples

Precision = Literal["auto", "int8", "float32"]
File = str | os.PathLike[str]
Size = int | str | Sequence[int]  # 224, "224x320" or (224, 320): a height and a width
Numbers = float | str | Sequence[float]  # one for all channels, or one for each

MIN_FIDELITY = 0.9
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
    calibrate: Samples | None
    keep_float: str | Sequence[str] | None
    min_fidelity: float


@dataclass(frozen=True)
class ImportOptions:
    precision: Precision = "auto"  # of a hub model, or of one that is calibrated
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
    # For static quantization
    calibrate: Samples | None = None
    keep_float: Sequence[str] | None = None  # layers
    min_fidelity: float = MIN_FIDELITY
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
        self._check_calibration()

    def _check_calibration(self) -> None:
        """Before a download, so that a slip costs no time."""
        if not isinstance(self.min_fidelity, Real) or not 0 <= self.min_fidelity <= 1:
            raise invalid("min_fidelity", "must be a number from 0 to 1")
        if self.keep_float is not None:
            names = self.keep_float
            is_list = isinstance(names, Iterable) and not isinstance(names, str)
            object.__setattr__(self, "keep_float", tuple(map(str, names if is_list else [names])))
        if (inputs := self.calibrate) is None:
            for name in self.given(("keep_float", "min_fidelity")):
                raise invalid(name, "is for static quantization; add calibrate")
            return
        if self.precision == "float32":
            raise invalid("precision", "is float32, but calibrate makes int8; leave out either")
        if isinstance(inputs, str | os.PathLike) and not os.path.exists(os.path.expanduser(inputs)):
            missing = shorten(str(inputs), 300)
            raise invalid("calibrate", f"names {missing}, which does not exist", "unreadable")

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


def needs_no_calibration() -> GemmserveError:
    return invalid("calibrate", "is not for transformers, whose int8 needs none; leave it out")
