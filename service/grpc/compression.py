"""Compressed messages. gRPC would inflate them outside the budget, and often on the event loop."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial

from gemmserve.engine.errors import GemmserveError, human_size
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http import compression
from gemmserve.service.pipeline.call import Call

_CHUNK = 1 << 18  # bytes


async def inflated(call: Call, data: bytes, limit: int, cure: str = "send less") -> Bytes:
    """The message, if it is within the limit both as sent and as inflated."""
    _check_size(limit, cure, len(data))
    if data.startswith(b"\n") or not (coding := _coding(data)):  # most begin with a name
        return data
    check_size = partial(_check_size, limit, cure)
    gathered = bytearray()
    async for piece in compression.inflated(_chunks(data), coding, call, check_size):
        call.reserve(len(piece))
        gathered += piece
    return gathered


def _check_size(limit: int, cure: str, size: int) -> None:
    if size > limit:
        message = f"the message is over the limit of {human_size(limit)}; {cure}"
        raise GemmserveError(message, "too_large")


def _coding(data: bytes) -> bytes | None:
    """grpcio keeps the flag to itself, but none of our messages can start as these do.

    To protobuf, gzip starts with no valid tag, and deflate with a number in an odd field.
    """
    start = int.from_bytes(data[:2])
    if start == 0x1F8B:
        return b"gzip"
    return b"deflate" if start & 0x8F00 == 0x0800 and start % 31 == 0 else None


async def _chunks(data: bytes) -> AsyncIterator[Bytes]:
    for start in range(0, len(data), _CHUNK):
        yield data[start : start + _CHUNK]
