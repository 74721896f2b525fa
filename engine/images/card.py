"""What a model that takes images says of itself. It is stored, and so is part of the format."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

LONGEST_SIDE = 4096  # of what a model is given

Length = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Channels = Literal["rgb", "bgr", "grey"]
Layout = Literal["NCHW", "NHWC"]


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Preprocessing(_Frozen):
    """Its stages, in their order. A size is a height and a width."""

    resize: Length | tuple[Length, Length]  # one number is the shorter side, and keeps the shape
    interpolation: Interpolation = "bilinear"
    crop: tuple[Length, Length]  # from the centre
    # How a margin of half a pixel rounds: as in transformers, or as in torchvision
    margin: Literal["down", "even"] = "even"
    channels: Channels = "rgb"
    # `(pixel·rescale - mean) / std`, by channel. With no mean, an 8-bit input gets the pixels.
    rescale: Annotated[float, Field(gt=0, le=1e6)] = 1 / 255
    mean: tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...] = ()
    std: tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image's pixels."""
        return *self.crop, 1 if self.channels == "grey" else 3

    @model_validator(mode="after")
    def _check(self) -> Self:
        least = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize
        if self.crop[0] > least[0] or self.crop[1] > least[1]:
            raise ValueError(f"resize must be at least the crop, {self.crop[0]}x{self.crop[1]}")
        if len(self.mean) != len(self.std) or len(self.mean) not in (0, self.shape[2]):
            raise ValueError(f"mean and std must both be given, for {self.shape[2]} channels")
        return self


class ImageFidelity(_Frozen):
    """How near the model's embeddings of the probe images are to those in float32."""

    mean_cosine: float
    worst_cosine: float


class ImageCard(_Frozen):
    input: str  # the model's own, which the preprocessing computes
    layout: Layout  # of that input
    preprocessing: Preprocessing

    embedding: str | None = None  # the tensor that `embed` gives
    logits: str | None = None  # the tensor that has a number for each label
    scores: Literal["softmax", "sigmoid", "identity"] = "softmax"  # of the logits

    source: str | None = None  # a hub id
    revision: str | None = None
    precision: Literal["int8", "mixed", "float32"] | None = None  # None if a file decides it
    widened: tuple[str, ...] = ()  # the products that stay float32 in a mixed model
    fidelity: ImageFidelity | None = None

    labels: tuple[str, ...] = ()
