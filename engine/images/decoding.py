"""From an image as people have it to the pixels that a model wants. Pillow does the work."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol, runtime_checkable

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import UINT8, Array

if TYPE_CHECKING:  # Pillow is loaded with the first image, so that an idle server stays small
    from PIL.Image import Image


@runtime_checkable
class PillowImage(Protocol):
    """Stands for `PIL.Image.Image`, whose module need not be loaded to name it."""

    def getbands(self) -> tuple[str, ...]: ...


# A string is a path, so none may come from a request.
ImageSource = str | os.PathLike[str] | Bytes | BinaryIO | PillowImage | Array

MOST_PIXELS = 1 << 26
MOST_ELONGATED = 100  # a thinner image would be resized to far more pixels than it has
_MOST_SCANS = 500  # of a progressive JPEG, each of which may be a few bytes and a whole pass
_FORMATS = ("JPEG", "PNG", "WEBP")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|RIFF....WEBP", re.DOTALL)
_BYTES_PER_PIXEL = 4  # of each copy that Pillow holds
_ORIENTATION = 0x0112  # the EXIF tag, and what undoes each of its values
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def is_image_file(start: Bytes) -> bool:
    return _SIGNATURE.match(bytes(start[:12])) is not None


def read_pixels(source: ImageSource, steps: Preprocessing, field: str = "image") -> Array:
    """uint8 [height, width, channels]."""
    return pixels_of(open_image(source, field), steps, field)


def open_image(source: ImageSource, field: str) -> Image:
    """Reads only a file's header, and refuses an image that is past the limits."""
    from PIL import Image

    if isinstance(source, Image.Image):
        image = source
    elif isinstance(source, np.ndarray):
        if source.dtype != UINT8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise invalid(
                field, "as an array must be uint8 [height, width], or with 3 or 4 channels"
            )
        image = Image.fromarray(source)
    else:
        image = _open_file(bytes(file_bytes(source, field)), field)
    short, long = sorted(image.size)
    if short * long > MOST_PIXELS:
        raise _too_many_pixels(field)
    if not short or long > MOST_ELONGATED * short:
        shape = f"{image.width}x{image.height}, over {MOST_ELONGATED} times as long as it is wide"
        raise invalid(field, f"is {shape}; crop it", "too_large")
    return image


def file_bytes(source: object, field: str) -> Bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return source
    if isinstance(source, io.BufferedIOBase):
        return source.read()
    if not isinstance(source, str | os.PathLike):
        raise invalid(field, "must be a path, a binary file or its bytes, a PIL image or an array")
    try:
        return Path(source).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        cause = "gemmserve fetches no URL" if "://" in str(source) else shorten(str(error), 300)
        raise invalid(field, f"cannot be read: {cause}", "unreadable") from None


def memory_for(image: Image, steps: Preprocessing) -> int:
    """About the most bytes that `pixels_of` holds at once."""
    is_plain = image.format == "JPEG" and not image.info.get("progressive")
    copies = 3 if is_plain else 5  # a decoder's own, and those that take away an alpha channel
    width, height = _resized(image.size, steps)
    return _BYTES_PER_PIXEL * (copies * image.width * image.height + 2 * width * height)


def pixels_of(image: Image, steps: Preprocessing, field: str) -> Array:
    """Decodes what `open_image` gave."""
    from PIL.Image import Resampling

    image = as_shown(image, field)
    image = image.convert("L") if steps.channels == "grey" else image
    image = image.resize(_resized(image.size, steps), Resampling[steps.interpolation.upper()])
    height, width = steps.crop
    margins = image.width - width, image.height - height
    left, top = (round(both / 2) if steps.margin == "even" else both // 2 for both in margins)
    pixels = np.asarray(image.crop((left, top, left + width, top + height))).reshape(steps.shape)
    return pixels[..., ::-1] if steps.channels == "bgr" else pixels


def as_shown(image: Image, field: str) -> Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image

    if image.mode == "F":
        raise invalid(field, "holds floats, whose range is not known; convert it to RGB")
    with _decoding(field):
        image.load()
        turn = None
        with suppress(Exception):  # damaged metadata does not harm the picture
            turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
        if image.mode.startswith("I"):
            image = _high_bytes(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(Image.Transpose[turn]) if turn else image


def _high_bytes(grey: Image) -> Image:
    """Pillow would clip 16 bits of grey at 255, and so turn nearly all of them white."""
    from PIL import Image

    levels = np.asarray(grey)
    high = (levels >> 8).clip(0, 255).astype(UINT8)
    if "transparency" in grey.info:
        high[levels == grey.info["transparency"]] = 255
    return Image.fromarray(high)


def _resized(size: tuple[int, int], steps: Preprocessing) -> tuple[int, int]:
    """Both are a width and a height, as Pillow has them."""
    if not isinstance(steps.resize, int):
        return steps.resize[1], steps.resize[0]
    return steps.resize * size[0] // min(size), steps.resize * size[1] // min(size)


def _open_file(data: bytes, field: str) -> Image:
    from PIL import Image

    if not is_image_file(data):
        cure = "convert it to one" if data else "it is empty"
        raise invalid(field, f"is not a JPEG, PNG or WebP file; {cure}", "unreadable")
    with _decoding(field):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MOST_SCANS:
        raise invalid(field, f"is a JPEG of over {_MOST_SCANS} scans; save it again", "too_large")
    return image


@contextmanager
def _decoding(field: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(field) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds for a bad file
        known = not isinstance(error, UnidentifiedImageError)
        cause = f" ({shorten(str(error))})" * known
        complaint = f"is truncated or damaged{cause}; send the whole file"
        raise invalid(field, complaint, "unreadable") from None


def _too_many_pixels(field: str) -> GemmserveError:
    return invalid(field, f"has over {MOST_PIXELS} pixels; make it smaller", "too_large")
