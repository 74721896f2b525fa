"""From an image as people have it to the pixels that a model wants. Pillow does the work."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, runtime_checkable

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
_MOST_SCANS = 500  # of a JPEG, each of which may be a few bytes and cost a whole pass
# With a length and a number of channels that a scan may have, so an appended video has no match.
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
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


def read_pixels(source: ImageSource, preprocessing: Preprocessing, field: str = "image") -> Array:
    """uint8 [height, width, channels]."""
    from PIL.Image import Resampling

    image = open_image(source, field)
    largest_copy(image, preprocessing, field)  # which may refuse it
    image = as_shown(image, field)
    image = image.convert("L") if preprocessing.channels == "grey" else image
    interpolation = Resampling[preprocessing.interpolation.upper()]
    image = image.resize(_resized(image.size, preprocessing), interpolation)
    height, width = preprocessing.crop
    rounded = round if preprocessing.margin == "even" else int
    left, top = rounded((image.width - width) / 2), rounded((image.height - height) / 2)
    image = image.crop((left, top, left + width, top + height))
    pixels = np.asarray(image).reshape(preprocessing.shape)
    return pixels[..., ::-1] if preprocessing.channels == "bgr" else pixels


def open_image(source: ImageSource, field: str) -> Image:
    """Reads only a file's header, and refuses an image that is past the limits."""
    from PIL import Image

    if isinstance(source, Image.Image):
        image = source
    elif isinstance(source, np.ndarray):
        array = source[..., 0] if source.shape[2:] == (1,) else source
        is_shaped = array.size and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))
        if array.dtype != UINT8 or not is_shaped:
            wanted = "uint8 [height, width], or with 1, 3 or 4 channels last"
            raise invalid(field, f"is {source.dtype} {list(source.shape)}, but must be {wanted}")
        image = Image.fromarray(array)
    else:
        image = _open_file(bytes(file_bytes(source, field)), field)
    short, long = sorted(image.size)
    if short * long > MOST_PIXELS:
        raise _too_many_pixels(field)
    if not short or long > MOST_ELONGATED * short:
        shape = f"{image.width}x{image.height}, over {MOST_ELONGATED} times as long as it is wide"
        raise invalid(field, f"is {shape}; crop it", "too_large")
    return image


def is_open_file(source: object) -> bool:
    """Temporary files and web frameworks' uploads share no base class."""
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def file_bytes(source: Any, field: str) -> Bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return source
    is_open = is_open_file(source) and not isinstance(source, io.TextIOBase)
    if not (is_open or isinstance(source, str | os.PathLike)):
        raise invalid(field, "must be a path, a binary file or its bytes, a PIL image or an array")
    try:
        if not is_open:
            return Path(source).expanduser().read_bytes()
        with suppress(AttributeError, OSError):  # as Pillow does, for one that was just written
            source.seek(0)
        return bytes(source.read())
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        cause = "gemmserve fetches no URL" if "://" in str(source) else shorten(str(error), 300)
        raise invalid(field, f"cannot be read: {cause}", "unreadable") from None


def largest_copy(image: Image, preprocessing: Preprocessing, field: str) -> int:
    """Its pixels before or after resizing, which bound its cost. Raises if they are too many."""
    width, height = _resized(image.size, preprocessing)
    if width * height > MOST_PIXELS:
        complaint = f"would be resized to {width}x{height}, which is over {MOST_PIXELS} pixels"
        raise invalid(field, f"{complaint}; crop it", "too_large")
    return max(image.width * image.height, width * height)


def memory_for(image: Image, preprocessing: Preprocessing) -> int:
    """About the most bytes that `read_pixels` holds at once."""
    is_plain = image.format == "JPEG" and not image.info.get("progressive")
    copies = 3 if is_plain else 5  # a decoder's own, and those that take away an alpha channel
    width, height = _resized(image.size, preprocessing)
    return _BYTES_PER_PIXEL * (copies * image.width * image.height + 2 * width * height)


def as_shown(image: Image, field: str) -> Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image

    if image.mode in ("F", "I"):
        numbers = "floats" if image.mode == "F" else "32-bit integers"
        raise invalid(field, f"holds {numbers}, whose range is not known; convert it to RGB")
    with _decoding(field):
        image.load()
        turn = None
        with suppress(Exception):  # damaged metadata does not harm the picture
            turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
        if image.mode.startswith("I;16"):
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
    high = (levels >> 8).astype(UINT8)
    if "transparency" in grey.info:
        high[levels == grey.info["transparency"]] = 255
    return Image.fromarray(high)


def _resized(size: tuple[int, int], preprocessing: Preprocessing) -> tuple[int, int]:
    """Both are a width and a height, as Pillow has them."""
    if not isinstance(preprocessing.resize, int):
        return preprocessing.resize[1], preprocessing.resize[0]
    return preprocessing.resize * size[0] // min(size), preprocessing.resize * size[1] // min(size)


def _open_file(data: bytes, field: str) -> Image:
    from PIL import Image

    if not is_image_file(data):
        cure = "convert it to one" if data else "it is empty"
        raise invalid(field, f"is not a JPEG, PNG or WebP file; {cure}", "unreadable")
    with _decoding(field):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    # Whether or not it calls itself progressive
    if data.startswith(b"\xff") and any(islice(_SCAN.finditer(data), _MOST_SCANS, None)):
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
