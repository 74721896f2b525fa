"""One HTTP request in progress: its headers, its body, and its share of the memory budget."""

from __future__ import annotations

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.requests import Request
from starlette.types import Receive, Scope

from gemmserve.engine.errors import GemmserveError, too_large
from gemmserve.engine.safetensors import Bytes
from gemmserve.engine.store.folder import store_errors
from gemmserve.service.settings import ServerSettings

_SPOOL_SIZE = 4 << 20  # of an upload, held in memory between writes to disk


class Budget:
    """The bytes that requests in progress may hold. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserved = 0


class Exchange:
    __slots__ = (
        "_budget",
        "_reserved",
        "_settings",
        "device",
        "headers",
        "id",
        "label",
        "receive",
        "scope",
    )

    def __init__(
        self, scope: Scope, receive: Receive, settings: ServerSettings, budget: Budget
    ) -> None:
        self.scope = scope
        self.receive = receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = b""
        self.label: str | None = None  # its `operator` in the metrics; None is not counted
        self.device = "none"
        self._settings = settings
        self._budget = budget
        self._reserved = 0

    @staticmethod
    def of(request: Request, label: str) -> Exchange:
        exchange: Exchange = request.scope["gemmserve"]
        exchange.label = label
        return exchange

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def reserve(self, nbytes: int) -> None:
        """Claims memory before it is used, until the response has been sent."""
        budget = self._budget
        if budget.reserved + nbytes > budget.limit:
            if (total := self._reserved + nbytes) > budget.limit:
                raise too_large("this request", total, budget.limit, "max_in_flight_size")
            raise GemmserveError(
                "the server holds all the requests it can; retry shortly", "overloaded"
            )
        budget.reserved += nbytes
        self._reserved += nbytes

    def reserve_at_most(self, nbytes: int) -> None:
        """For what must stay possible at any size: if it passes the budget, it runs alone."""
        self.reserve(min(nbytes, self._budget.limit - self._reserved))

    def release(self) -> None:
        self._budget.reserved -= self._reserved
        self._reserved = 0

    async def read(self, setting: str = "max_request_size") -> Bytes:
        """The whole body, if it is within the limit of that name."""
        declared = self._declared_size(setting)
        self.reserve(declared)
        chunk, more = await self._next_chunk()
        if not more and len(chunk) == declared:
            return chunk
        body = bytearray()
        while True:
            if (size := len(body) + len(chunk)) > declared:  # a chunked body declares nothing
                self.check_size(size, setting)
                self.reserve(len(chunk))
            body += chunk
            if not more:
                return body
            chunk, more = await self._next_chunk()

    async def spool(self, folder: Path | None) -> Bytes:
        """An upload, which goes through a nameless file in `folder` unless it is small."""
        setting = "max_upload_size"
        if 0 < self._declared_size(setting) <= _SPOOL_SIZE:
            return await self.read(setting)
        self.reserve(_SPOOL_SIZE)
        with store_errors(), tempfile.TemporaryFile(dir=folder) as file:
            async for piece in self._pieces(setting):
                await asyncio.to_thread(file.write, piece)
            await asyncio.to_thread(file.flush)
            return (
                memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)) if file.tell() else b""
            )

    def check_size(self, size: int, setting: str) -> None:
        limit = getattr(self._settings, setting)
        if size > limit:
            subject = (
                "the JSON body (safetensors may be larger)" if "json" in setting else "the body"
            )
            raise too_large(subject, size, limit, setting)

    async def _pieces(self, setting: str) -> AsyncIterator[bytearray]:
        piece, size, more = bytearray(), 0, True
        while more:
            chunk, more = await self._next_chunk()
            self.check_size(size := size + len(chunk), setting)
            piece += chunk
            if len(piece) >= _SPOOL_SIZE or not more:
                yield piece
                piece = bytearray()

    def _declared_size(self, setting: str) -> int:
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise GemmserveError(
                "a compressed body is not understood; send it as it is", "unsupported_encoding"
            )
        size = int(self.headers.get(b"content-length", 0))
        self.check_size(size, setting)
        return size

    async def _next_chunk(self) -> tuple[bytes, bool]:
        try:
            async with asyncio.timeout(self._settings.stall_timeout):
                message = await self.receive()
        except TimeoutError:
            complaint = f"the body stalled for {self._settings.stall_timeout:g} s; send it again"
            raise GemmserveError(complaint, "timeout") from None
        if message["type"] != "http.request":
            raise GemmserveError("the client left before its body was complete", "unreadable")
        return message.get("body", b""), message.get("more_body", False)
