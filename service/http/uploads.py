"""Bodies that may be larger than memory: weights and models."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, NamedTuple

from gemmserve.engine.store.file import store_errors
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.threads import Result, Work

Check = Callable[[Bytes, int], None]  # given how a body starts, and the least that its size can be

_LIMIT = "max_upload_size"
_IN_MEMORY = 4 << 20  # of an upload, the most that is held there
_PIECE = 1 << 20  # bytes that are written at once
_MAPPED_SHARE = 1 / 8  # of the budget; the system can reclaim the rest of a mapped file
_START = 64  # bytes that tell a format


class Upload(NamedTuple):
    start: bytes
    size: int
    read: Callable[[], Bytes]  # for a thread to call, since unmapping a large file takes long


@asynccontextmanager
async def receive(exchange: Exchange, check: Check) -> AsyncIterator[Upload]:
    """The body, which goes through a nameless file in the store unless it is small."""
    exchange.check_body(_LIMIT)
    if 0 < exchange.length <= _IN_MEMORY:
        check(body := await exchange.read(_LIMIT), len(body))
        yield Upload(bytes(body[:_START]), len(body), lambda: body)
        return
    call, folder = exchange.call, exchange.pipeline.core.store.incoming
    call.reserve(_IN_MEMORY)
    call.reserve_at_most(exchange.length, _MAPPED_SHARE)
    file = await _on_disk(call, lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    try:
        start = await _copy(exchange, file, check)
        call.reserve_at_most(file.tell(), _MAPPED_SHARE)
        yield Upload(start, file.tell(), partial(_map, file) if start else bytes)
    finally:
        await _on_disk(call, file.close)


async def _copy(exchange: Exchange, file: IO[bytes], check: Check) -> bytes:
    """Returns how the body starts."""
    start, piece = b"", bytearray()

    async def write() -> None:
        check(start, max(file.tell() + len(piece), exchange.length))
        await _on_disk(exchange.call, partial(file.write, piece))
        piece.clear()

    async for chunk in exchange.chunks(_LIMIT):
        start += chunk[: _START - len(start)]
        piece.extend(chunk)
        if len(piece) >= _PIECE:
            await write()
    await write()
    await _on_disk(exchange.call, file.flush)
    return start


async def _on_disk(call: Call, work: Callable[[], Result]) -> Result:
    with store_errors():
        return await call.offload(Work.STORE, work, accepted=True)


def _map(file: IO[bytes]) -> Bytes:
    return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
