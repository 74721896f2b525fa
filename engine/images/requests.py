"""The fields and limits of requests with images. Clients import it, so it needs no kernels."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WithJsonSchema

from gemmserve.engine.compile.operator import Accepts, Operand, Operator
from gemmserve.engine.errors import invalid
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.images.decoding import (
    MOST_PIXELS,
    PillowImage,
    as_shown,
    file_bytes,
    is_open_file,
    open_image,
    read_pixels,
)
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import Array

# Of one request. A job, and a client's request, has at most AT_ONCE images.
MOST_IMAGES, AT_ONCE = 256, 16
MOST_REQUEST_PIXELS = AT_ONCE * MOST_PIXELS

_BASE64 = {"type": "string", "contentEncoding": "base64"}

# Encodings carry these as they do tensors. They are taken out before the fields are checked.
Images = Annotated[
    list[Operand],
    Field(default_factory=list, description="JPEG, PNG or WebP files. In JSON, base64."),
    WithJsonSchema({"anyOf": [{"type": "array", "items": _BASE64}, _BASE64]}),
    Accepts("ImageSource | Iterable[ImageSource]"),
]


class ImageTask(Operator):
    """The fields of a request that runs as `infer`."""

    images: Images


class Classify(ImageTask):
    top_k: int = Field(5, ge=1, description="How many labels each image gets, at most.")
    raw_scores: bool = Field(False, description="Give the logits.")


class Embed(ImageTask):
    normalize: bool = Field(False, description="Give vectors of length 1.")


def is_one_image(images: object) -> bool:
    """An array of four axes is several."""
    if isinstance(images, np.ndarray):
        return images.ndim < 4
    unordered = Mapping, set, frozenset  # which are then refused
    is_file = isinstance(images, str | bytes | bytearray | memoryview) or is_open_file(images)
    return is_file or isinstance(images, unordered) or not isinstance(images, Iterable)


def each_image(images: Any) -> Iterator[tuple[Any, str]]:
    """One image or any ordered collection of them, each with its field.

    Read each before taking the next: a generator may close its files, or reuse its array.
    """
    for index, image in enumerate([images] if is_one_image(images) else images):
        yield image, f"images.{index}"


def decoded_images(images: Any, preprocessing: Preprocessing) -> Iterator[Array]:
    return (read_pixels(image, preprocessing, field) for image, field in each_image(images))


def only_images(texts: object, **for_texts: object) -> None:
    """Of a method that was given images. Each keyword must be None."""
    for name, value in {"texts": texts, **for_texts}.items():
        if value is not None:
            raise invalid(name, "cannot go with images")


def plain_options(**options: object) -> dict[str, Any]:
    """Those that are not None, in Python's own types."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: one.item() if isinstance(one, np.generic) else one for name, one in given.items()}


def as_file(source: Any, field: str) -> Bytes:
    """What a client sends. A picture in memory becomes a PNG, which keeps every pixel."""
    if not isinstance(source, np.ndarray | PillowImage):
        if not len(data := file_bytes(source, field)):
            open_image(data, field)  # raises, as no encoding has an empty tensor
        return data
    file, image = io.BytesIO(), as_shown(open_image(source, field), field)
    image.save(file, "PNG", compress_level=1, exif=b"", icc_profile=None)
    return file.getvalue()
