"""Media types, and which of them a request has or asks for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.tensors.safetensors import Bytes

JSON = "application/json"
MULTIPART = "multipart/form-data"
NPY = "application/x-npy"
NPZ = "application/x-npz"
SAFETENSORS = "application/x-safetensors"
BINARY = "application/octet-stream"
IMAGES = ("image/jpeg", "image/png", "image/webp")

ANSWERS = (JSON, NPY, SAFETENSORS)
_USUAL_ANSWER = {JSON: JSON, MULTIPART: NPY, SAFETENSORS: SAFETENSORS}
# What curl and browsers send when they are not told.
_UNSTATED = ("", "application/x-www-form-urlencoded", "text/plain")


def media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return JSON if name in _UNSTATED or name.endswith("+json") else name


def sniff(body: Bytes) -> str:
    """The format of a file, by how it starts."""
    start = bytes(body[:9])
    if start.startswith(b"\x93NUMPY"):
        return NPY
    if start.startswith(b"PK\x03\x04"):
        return NPZ
    return SAFETENSORS if start[4:] == b"\0\0\0\0{" else JSON


@lru_cache(maxsize=256)
def formats(content_type: str, accept: str) -> tuple[str, str]:
    """The encodings of an operator's request and of its answer."""
    request = media_type(content_type)
    if request not in _USUAL_ANSWER:
        raise GemmserveError(
            f"the content type {shorten(request, 60)} is not understood here; send {JSON}, "
            f"{SAFETENSORS}, or .npy files as {MULTIPART} (curl -F a=@a.npy)",
            "unsupported_encoding",
        )
    return request, negotiate(accept, _USUAL_ANSWER[request], ANSWERS)


def negotiate(accept: str, usual: str, offered: Sequence[str]) -> str:
    """The offer that `Accept` weighs highest. A named type beats a wildcard of equal weight."""
    ranges: dict[str, tuple[float, int]] = {}
    for item in (accept.strip() or "*/*").lower().split(","):
        name, *parameters = (part.strip() for part in item.split(";"))
        ranges[NPY if name == NPZ else name] = _weight(parameters), -len(ranges)

    def rank(offer: str) -> tuple[float, bool, int, bool]:
        weight, order = (
            ranges.get(offer) or ranges.get("application/*") or ranges.get("*/*", (0, 0))
        )
        return weight, offer in ranges, order, offer == usual

    best = max(offered, key=rank)
    if rank(best)[0] <= 0:
        message = f"no answer fits Accept: {shorten(accept, 60)}; ask for {' or '.join(offered)}"
        raise GemmserveError(message, "not_acceptable")
    return best


def _weight(parameters: list[str]) -> float:
    try:
        return next((float(text[2:]) for text in parameters if text.startswith("q=")), 1.0)
    except ValueError:
        return 0.0
