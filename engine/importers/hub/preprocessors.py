"""Reads how transformers and timm would prepare a model's images."""

from __future__ import annotations

import math
import re
from typing import Any

from pydantic import ValidationError

from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.importers.hub.folder import Settings

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_LEAST_SQUASHED = 384  # ConvNeXt's processor crops only smaller images
_CROP = {"do_center_crop": True, "crop_size": 224}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# What each processor of transformers takes for the settings that its file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875, **_HALVES},
    "Bit": {"size": 224, "resample": 3, **_CROP, **_CLIP},
    "CLIP": {"size": 224, "resample": 3, **_CROP, **_CLIP},
    "MobileNetV1": {"size": 256, "resample": 2, **_CROP, **_HALVES},
    "MobileNetV2": {"size": 256, "resample": 2, **_CROP, **_HALVES},
}


def from_transformers(file: Settings, channels: int, usual: str | None = None) -> Preprocessing:
    """`file` is a preprocessor_config.json, and `usual` the processor if that names none."""
    named = file.get("image_processor_type", str, file.get("feature_extractor_type", str, ""))
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named) or usual
    if kind not in _DEFAULTS:
        known = [f"{name}ImageProcessor" for name in _DEFAULTS]
        raise file.refusal("image_processor_type", named or "missing", known)
    settings = Settings(_DEFAULTS[kind] | file.values, file.name)
    settings.allow(do_resize=True, do_pad=False, auto_map=None)
    square = settings.get("default_to_square", bool, kind == "ViT")
    crop = resize = _size(settings, "size", square or settings.get("use_square_size", bool, False))
    if kind == "ConvNext" and isinstance(resize, int):
        is_small, crop = resize < _LEAST_SQUASHED, (resize, resize)
        resize = int(resize / _share(settings)) if is_small else crop
    if settings.get("do_center_crop", bool, False):
        crop = _size(settings, "crop_size", square=True)
    if isinstance(crop, int):
        cure = "set do_center_crop and crop_size"
        raise unsupported(f"the model's {file.name} gives images of many shapes; {cure}")
    if (resample := settings.get("resample", int)) not in range(len(_FILTERS)):
        raise settings.refusal("resample", resample, range(len(_FILTERS)))
    rescales, normalizes = (settings.get(key, bool, True) for key in ("do_rescale", "do_normalize"))
    return _checked(
        settings,
        channels,
        mean=settings.values["image_mean"] if normalizes else 0,
        std=settings.values["image_std"] if normalizes else 1,
        rescale=settings.get("rescale_factor", float, 1 / 255) if rescales else 1,
        resize=resize,
        crop=crop,
        interpolation=_FILTERS[resample],
        margin="down",
    )


def from_timm(settings: Settings) -> Preprocessing:
    """`settings` is a `pretrained_cfg`."""
    shape = settings.get("input_size", list)
    if len(shape) != 3 or not all(type(n) is int for n in shape) or shape[1] != shape[2]:
        raise settings.refusal("input_size", shape, ["square images"])
    squashes = settings.choose("crop_mode", {"center": False, "squash": True}, "center")
    side = math.floor(shape[1] / _share(settings))
    return _checked(
        settings,
        shape[0],
        mean=settings.get("mean", list),
        std=settings.get("std", list),
        resize=(side, side) if squashes else side,
        crop=shape[1:],
        interpolation=settings.get("interpolation", str, "bicubic"),
        margin="even",
    )


def _share(settings: Settings) -> float:
    if not 0.1 <= (share := settings.get("crop_pct", float, 0.875)) <= 1:
        raise settings.refusal("crop_pct", share, ["those from 0.1 to 1"])
    return share


def _size(settings: Settings, key: str, square: bool) -> int | tuple[int, int]:
    match settings.values.get(key):
        case int(side):
            return (side, side) if square else side
        case [int(height), int(width)]:
            return height, width
        case dict():
            part = settings.part(key)
            if part.values.keys() == {"shortest_edge"}:
                return part.get("shortest_edge", int)
            if part.values.keys() == {"height", "width"}:
                return part.get("height", int), part.get("width", int)
    raise settings.refusal(key, settings.values.get(key), ["shortest_edge", "height and width"])


def _checked(settings: Settings, channels: int, **fields: Any) -> Preprocessing:
    if channels not in (1, 3):
        raise unsupported(f"the model takes images of {channels} channels, and not of 1 or 3")
    for key in "mean", "std":
        fields[key] = fields[key] if isinstance(fields[key], list) else [fields[key]] * channels
    try:
        return Preprocessing(channels="rgb" if channels == 3 else "grey", **fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
        raise unsupported(f"the model's {settings.name} is not supported ({cause})") from None
