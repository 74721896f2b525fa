"""One HTTP request in progress: its headers, its body, and its share of the memory budget."""

from __future__ import annotations

import asyncio
import math
import mmap
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive, Scope

from gemmserve.engine.errors import GemmserveError, invalid, too_large, too_late
from gemmserve.engine.store.file import store_errors
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service import heap
from gemmserve.service.admission import Admission, Lane, overloaded
from gemmserve.service.reply import Reply
from gemmserve.service.settings import ServerSettings

Result = TypeVar("Result")
# From another body to its reply and device, or to None if that must go the whole way.
RepeatWork = Callable[[bytes], Awaitable[tuple[Reply, str] | None]]

_SPOOL_SIZE = 4 << 20  # of an upload, the most that is held in memory
_PIECE = 1 << 20  # bytes of a body that are read in one turn, roughly, or written to disk at once
_READING, _ANSWERING = 2e-9, 1e-4  # seconds for a byte into fresh memory, and for a small answer
_MAPPED_SHARE = 1 / 8  # of the budget; the system can reclaim the rest of a mapped upload
_START = 64  # bytes of an upload that tell its format


class Exchange:
    __slots__ = (
        "_budget",
        "_mapped",
        "_reserved",
        "_settings",
        "admission",
        "arrived",
        "device",
        "headers",
        "id",
        "label",
        "receive",
        "repeat",
        "scope",
    )

    def __init__(
        self, scope: Scope, receive: Receive, settings: ServerSettings, admission: Admission
    ) -> None:
        self.scope = scope
        self.receive = receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = b""
        self.label: str | None = None  # its `operator` in the metrics; None is not counted
        self.device = "none"
        self.repeat: RepeatWork | None = None  # if it was small and brief
        self._settings = settings
        self.admission = admission
        self.arrived: float = scope.get("arrived") or time.perf_counter()
        self._budget = admission.budget
        self._reserved = 0
        self._mapped: list[mmap.mmap] = []

    @staticmethod
    def of(request: Request, label: str) -> Exchange:
        exchange: Exchange = request.scope["gemmserve"]
        exchange.label = label
        return exchange

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def looks(self) -> tuple[Hashable, bytes]:
        """What hints at its cost before it is read: its kind, and as much of its body as came."""
        return (self.scope["path"], self._length() or self.id), self.scope.get("body_start", b"")

    def deadline(self) -> float:
        """By `time.perf_counter`."""
        text = self.headers.get(b"gemmserve-deadline")
        if text is None:
            return math.inf
        with suppress(ValueError):
            if float(text) >= 0:
                return self.arrived + float(text)
        raise invalid("Gemmserve-Deadline", "must be a number of seconds, such as 0.5")

    async def offload(
        self, lane: Lane, work: Callable[[], Result], accepted: bool = False
    ) -> Result:
        """Runs work on a thread. Unless it was `accepted` before, it may be refused or dropped."""
        waited = await self.admission.take_seat(lane, accepted)
        try:
            if waited and not accepted:
                await self._check_wanted()
            return await asyncio.to_thread(work)
        finally:
            self.admission.seats[lane].release()

    def reserve(self, nbytes: int) -> None:
        """Claims memory before it is used, until the response has been sent."""
        budget = self._budget
        if budget.reserved + nbytes > budget.limit:
            if (total := self._reserved + nbytes) > budget.limit:
                raise too_large("this request", total, budget.limit, "max_in_flight_size")
            raise overloaded()
        budget.reserved += nbytes
        budget.peak = max(budget.peak, budget.reserved)
        self._reserved += nbytes

    def reserve_at_most(self, nbytes: int, share: float = 1 / 2) -> None:
        """For what must stay possible at any size: it claims up to a share of the budget.

        More would stop all other requests, and would never be granted on a busy server.
        """
        self.reserve(max(0, min(nbytes, int(self._budget.limit * share) - self._reserved)))

    def release(self) -> None:
        self._budget.reserved -= self._reserved
        self._reserved = 0
        if self._mapped:  # whoever lets go of it last frees the file, which can take seconds
            asyncio.get_running_loop().run_in_executor(None, self._mapped.clear)

    async def read(self, setting: str = "max_request_size", growth: int = 1) -> Bytes:
        """The whole body, if within the limit of that name. `growth` times its size is claimed."""
        declared = self._declared_size(setting)
        self.reserve(declared * growth)
        admission, looks = self.admission, self.looks()
        if admission.fullness(*looks) >= 1:
            raise overloaded()
        admission.arriving += 1
        try:
            await admission.turns.take(min(declared, 2 * _PIECE) * _READING + _ANSWERING)
            if admission.queue_fullness(*looks) >= 1:  # it has filled meanwhile
                raise overloaded()
            body = await (self._read_all(declared) if declared else self._gather(setting, growth))
            await admission.turns.take(ahead=True)  # to be decoded
        finally:
            admission.arriving -= 1
        return body

    async def spool(self, folder: Path | None, check: Callable[[Bytes, int], None]) -> Bytes:
        """An upload, which goes through a nameless file in `folder` unless it is small.

        `check` may refuse it early, by how it starts and by the least that its size can be.
        """
        setting = "max_upload_size"
        if 0 < (declared := self._declared_size(setting)) <= _SPOOL_SIZE:
            check(body := await self.read(setting), declared)
            return body
        self.reserve(_SPOOL_SIZE)
        on_disk, start, size = partial(self.offload, Lane.STORE, accepted=True), b"", 0
        with store_errors():
            file = await on_disk(lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            try:
                async for piece in self._pieces(setting):
                    start, size = start or bytes(piece[:_START]), size + len(piece)
                    check(start, max(size, declared))
                    await on_disk(partial(file.write, piece))
                await on_disk(file.flush)
                if not size:
                    return b""
                self.reserve_at_most(size, _MAPPED_SHARE)
                self._mapped.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
                return memoryview(self._mapped[-1])
            finally:
                await on_disk(file.close)

    def check_size(self, size: int, setting: str) -> None:
        limit = getattr(self._settings, setting)
        if size > limit:
            subject = (
                "the JSON body (safetensors may be larger)" if "json" in setting else "the body"
            )
            raise too_large(subject, size, limit, setting)

    async def _read_all(self, size: int) -> Bytes:
        chunk, more = await self._receive()
        if not more:
            return chunk
        body, end = heap.untouched(size), len(chunk)
        body[:end] = chunk
        while more:
            chunk, more = await self._next_chunk()
            body[end : (end := end + len(chunk))] = chunk
        return body[:end]

    async def _gather(self, setting: str, growth: int) -> Bytes:
        """A body of unknown size."""
        body, more = bytearray(), True
        while more:
            chunk, more = await self._next_chunk()
            self.check_size(len(body) + len(chunk), setting)
            self.reserve(len(chunk) * growth)
            body += chunk
        return body

    async def _pieces(self, setting: str) -> AsyncIterator[Bytes]:
        gathered, size, more = bytearray(), 0, True
        while more:
            chunk, more = await self._next_chunk()
            self.check_size(size := size + len(chunk), setting)
            if len(chunk) >= _PIECE and not gathered:
                yield chunk
                continue
            gathered += chunk
            if len(gathered) >= _PIECE or not more:
                yield gathered
                gathered.clear()  # our caller still holds it

    def _length(self) -> int:
        """HTTP allows any number of leading zeros, and `int` does not."""
        return int(self.headers.get(b"content-length", b"").lstrip(b"0") or 0)

    def _declared_size(self, setting: str) -> int:
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise GemmserveError(
                "a compressed body is not understood; send it as it is", "unsupported_encoding"
            )
        size = self._length()
        self.check_size(size, setting)
        return size

    async def _next_chunk(self) -> tuple[Bytes, bool]:
        await self.admission.turns.take(_PIECE * _READING)
        return await self._receive()

    async def _receive(self) -> tuple[Bytes, bool]:
        message = await self.receive()
        if message["type"] != "http.request":
            raise GemmserveError("the client left before its body was complete", "unreadable")
        return message.get("body", b""), message.get("more_body", False)

    async def _check_wanted(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                while (await self.receive())["type"] != "http.disconnect":
                    pass
            raise GemmserveError("the client left before its answer", "deadline")
        if time.perf_counter() > self.deadline():
            raise too_late()
