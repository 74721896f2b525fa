"""One client's connection: a task that reads a head, calls the application, and starts again."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from contextlib import suppress
from typing import Any

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.front import Repeat
from gemmserve.service.http import framing
from gemmserve.service.http.cycle import Cycle, stalled
from gemmserve.service.http.lobby import Lobby
from gemmserve.service.http.site import Site
from gemmserve.service.http.stream import Stream
from gemmserve.service.reply import error_reply

_IDLE_TIMEOUT = 75.0  # longer than proxies keep their connections, so that they close first

log = logging.getLogger("gemmserve")


class Connection(Stream):
    def __init__(self, site: Site, lobby: Lobby, plain: socket.socket | None) -> None:
        super().__init__(plain, site.landing, site.settings.stall_timeout)
        self._site = site
        self._lobby = lobby
        self._head_limit: int = site.settings.max_header_size
        self._cycle: Cycle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        server, task = self._site.server, asyncio.create_task(self._serve())
        server.connections.add(self)  # type: ignore[arg-type]
        server.tasks.add(task)
        task.add_done_callback(server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.server.connections.discard(self)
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
                self.write(self._site.encode(error_reply(error), keep_alive=False))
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
        last_head: framing.Head | None = None
        repeat: Repeat | None = None  # the application may leave this in a scope
        while True:
            head = await self._next_head()
            if self._lobby.would_hold(head, self.unread) and self._leave_to_lobby(head):
                return
            arrived = time.perf_counter()
            cycle = self._cycle = Cycle(self, head, site.server, self._head_limit)
            if repeat and head is last_head and (reply := await repeat(arrived, cycle.peek)):
                cycle.answer(reply)
            else:
                scope = {**common, **head.scope, "body_start": self.unread, "arrived": arrived}
                await site.app(scope, cycle.receive, cycle.send)
                last_head, repeat = head, scope.get("repeat")
            if cycle.keep_alive:
                await cycle.skip_body()
            if not (cycle.keep_alive and cycle.answered):
                return
            self._cycle = None
            if self.unread:  # a client that pipelines must not keep the event loop to itself
                await asyncio.sleep(0)

    async def _next_head(self) -> framing.Head:
        self.allow(_IDLE_TIMEOUT)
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

    def _leave_to_lobby(self, head: framing.Head) -> bool:
        """Only a socket without TLS can go, and only if nothing but this request is under way."""
        left = (head.length or 0) - len(self.unread)
        if self.plain and left >= 0 and not self.transport.get_write_buffer_size():
            with suppress(OSError):
                self._lobby.take_over(self.plain.dup(), head, left)
                self.unread = b""
                return True
        return False

    async def _linger(self) -> None:
        """Closing a socket that has unread input resets it, and the client may lose its answer."""
        if self.transport.can_write_eof() and not self.transport.is_closing():
            with suppress(OSError):
                self.transport.write_eof()
        await self.skip(1 << 62)

    def _common_scope(self) -> dict[str, Any]:
        about = self.transport.get_extra_info
        ours, theirs = about("sockname"), about("peername")
        return {
            "type": "http",
            # Below 2.4, Starlette reads the request's body while it sends a file.
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "scheme": "https" if about("sslcontext") else "http",
            "server": ours and ours[:2],
            "client": theirs and theirs[:2],
            "root_path": "",
        }
