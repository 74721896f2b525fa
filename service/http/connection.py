"""One client's connection: a task that reads a head, calls the application, and starts again."""

from __future__ import annotations

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp
from uvicorn.server import ServerState

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.http import framing
from gemmserve.service.http.cycle import Cycle, stalled
from gemmserve.service.http.stream import READ_AHEAD, Stream
from gemmserve.service.reply import error_reply
from gemmserve.service.settings import ServerSettings

_IDLE_TIMEOUT = 75.0  # longer than proxies keep their connections, so that they close first
_LINGER = 5.0  # seconds for which the rest of a refused request is thrown away

log = logging.getLogger("gemmserve")


@dataclass(frozen=True)
class Site:
    """What the connections of one server share."""

    app: ASGIApp
    settings: ServerSettings
    server: ServerState  # by which uvicorn knows what to wait for when it shuts down
    landing: memoryview = field(default_factory=lambda: memoryview(bytearray(READ_AHEAD)))


class Connection(Stream):
    def __init__(self, site: Site, plain: socket.socket | None) -> None:
        super().__init__(plain, site.landing, site.settings.stall_timeout)
        self._site = site
        self._head_limit: int = site.settings.max_header_size
        self._cycle: Cycle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        server, task = self._site.server, asyncio.create_task(self._serve())
        server.connections.add(self)  # type: ignore[arg-type]
        server.tasks.add(task)
        task.add_done_callback(server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.server.connections.discard(self)  # type: ignore[arg-type]
        super().connection_lost(exc)

    def retire(self, within: float) -> None:
        """Uvicorn calls this when its lame duck begins, which each answer looks for anyway."""

    def shutdown(self) -> None:
        """Uvicorn calls this when it has stopped listening."""
        if self._cycle is None:
            self.transport.close()
        else:
            self._cycle.keep_alive = False

    async def _serve(self) -> None:
        try:
            try:
                await self._answer_all()
            except GemmserveError as error:
                self._refuse(error)
            else:
                if not (self.unread or (self._cycle and self._cycle.in_body)):
                    return
            await self._linger()
        except (EOFError, TimeoutError):
            pass
        except Exception as error:
            log.error("a connection failed", exc_info=error)
        finally:
            self._cycle = None
            self.transport.close()

    async def _answer_all(self) -> None:
        site, common = self._site, self._common_scope()
        while True:
            head = await self._next_head()
            cycle = self._cycle = Cycle(self, head, site.server, self._head_limit)
            await site.app({**common, **head.scope}, cycle.receive, cycle.send)
            if cycle.left and cycle.keep_alive:
                self.allow(min(_LINGER, self.stall))
                await self.skip(cycle.left)
            if not (cycle.keep_alive and cycle.answered):
                return
            self._cycle = None
            self.allow(_IDLE_TIMEOUT)
            if self.unread:  # a client that pipelines must not keep the event loop to itself
                await asyncio.sleep(0)

    async def _next_head(self) -> framing.Head:
        while not (text := self.unread.lstrip(b"\r\n")):
            self.unread = b""
            await self.more()
        self.unread, searched = text, 0
        self.allow(self.stall)
        while not (end := framing.END_OF_HEAD.search(self.unread, searched, self._head_limit)):
            framing.check_start(self.unread)
            if len(self.unread) > self._head_limit:
                raise framing.head_too_large(len(self.unread), self._head_limit)
            searched = max(len(self.unread) - 2, 0)
            try:
                await self.more()
            except TimeoutError:
                raise stalled("head", self) from None
        if self.transport.is_closing():
            raise EOFError
        return framing.read_head(self.take(end.end()))

    def _refuse(self, error: GemmserveError) -> None:
        """For what never became a request."""
        reply = error_reply(error)
        common = [*self._site.server.default_headers, (b"connection", b"close")]
        self.write(framing.write_head(reply.status_code, [*common, *reply.raw_headers]))
        self.write(b"".join(reply.pieces))

    async def _linger(self) -> None:
        """Closing a socket that has unread input resets it, and the client may lose its answer."""
        if self.transport.can_write_eof() and not self.transport.is_closing():
            with suppress(OSError):
                self.transport.write_eof()
        self.allow(min(_LINGER, self.stall))
        await self.skip(1 << 62)

    def _common_scope(self) -> dict[str, Any]:
        about = self.transport.get_extra_info
        ours, theirs = about("sockname"), about("peername")
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},  # or Starlette polls `receive`
            "scheme": "https" if about("sslcontext") else "http",
            "server": ours and ours[:2],
            "client": theirs and theirs[:2],
            "root_path": "",
        }
