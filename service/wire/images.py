"""The image files in a request's `images`, whatever its encoding. A string is never a path."""

from __future__ import annotations

import re
from base64 import b64decode
from typing import Any

import numpy as np

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import UINT8

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_START = 1 << 17  # bytes of a file, and more than a JPEG's longest comment
_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n=")


def files_of(images: Any) -> list[Bytes]:
    items = images if isinstance(images, list) else [images]
    return [_file(item, f"images.{index}") for index, item in enumerate(items)]


def files_in_body(body: Bytes) -> list[Bytes]:
    """Of a body that should be just a file. Every image has a zero byte, which curl -d drops."""
    if len(body) and b"\0" not in bytes(body[:_START]):
        cure = "with curl, send it by --data-binary @FILE, and not by -d or by its name"
        raise invalid("images.0", f"is not the bytes of an image file; {cure}", "unreadable")
    return [body] if len(body) else []


def _file(item: Any, field: str) -> Bytes:
    if isinstance(item, dict) and item.keys() == {"data"}:  # as forms and safetensors nest it
        item = item["data"]
    if isinstance(item, np.ndarray) and (item.dtype, item.ndim) == (UINT8, 1):
        return item.data
    if isinstance(item, bytes | bytearray | memoryview):
        return item
    if not isinstance(item, str):
        raise invalid(field, "must be a JPEG, PNG or WebP file; in JSON, send it in base64")
    prefix = _DATA_URL.match(item)
    letters = item[prefix.end() if prefix else 0 :]
    try:
        # `base64` wraps its lines, and URLs have an alphabet of their own and no padding.
        letters = letters.translate(_TO_STANDARD) if letters.isascii() else "?"
        return b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        cure = "send the file's contents, as the server opens no path and fetches no URL"
        raise invalid(field, f"is not base64; {cure}", "unreadable") from None
