"""Compressed messages. gRPC would inflate them outside the budget, and often on the event loop."""

from __future__ import annotations

from collections.abc import AsyncIterator

from gemmserve.engine.errors import GemmserveError, human_size
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http import compression
from gemmserve.service.pipeline.call import Call

_CHUNK = 1 << 18  # bytes


async def inflated(call: Call, data: bytes, limit: int, cure: str = "send less") -> Bytes:
    """The message, if it is within the limit both as sent and as inflated."""

    def check_size(size: int) -> None:
        if size > limit:
            message = f"the message is over the limit of {human_size(limit)}; {cure}"
            raise GemmserveError(message, "too_large")

    check_size(len(data))
    if not (coding := _coding(data)):
        return data
    gathered = bytearray()
    async for piece in compression.inflated(_chunks(data), coding, call, check_size):
        call.reserve(len(piece))
        gathered += piece
    return gathered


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
