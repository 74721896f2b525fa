"""One client's connection: uvicorn's HTTP/1.1, with the limits and time-outs that it lacks.

No request sets a timer. The server looks at every connection twice a second instead, and ends
those that have been waiting for the same thing for too long.
"""

from __future__ import annotations

import mmap
import socket
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from gemmserve.engine.errors import GemmserveError, too_large
from gemmserve.service.exchange import DROP_BODY, FAULT
from gemmserve.service.reply import error_reply
from gemmserve.service.settings import ServerSettings

_PROGRESS = 1 << 16  # bytes of a body that count as not stalling, so that a trickle does
_IDLE_TIMEOUT = 75.0  # longer than proxies keep their connections, so that they close first
_LINGER = 5.0  # seconds for which the rest of a refused request is read and thrown away
_MAX_PIPELINED = 256
_VOID = mmap.mmap(-1, 4 << 20)  # never read


class Connection(HttpToolsProtocol):
    def __init__(self, settings: ServerSettings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings
        self._head_limit: int = settings.max_header_size
        self._framing = 0  # bytes received since a head ended or a body last grew
        self._body_bytes = 0
        self._in_body = False
        self._deaf = False  # all further input is thrown away
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last one pipelined
        self._unwanted: RequestResponseCycle | None = None  # its body is thrown away
        self._to_skip = 0  # bytes that remain of a body that has had its answer
        self._drains = 0
        self._awaited: Hashable = None
        self._waited = 0.0

    def data_received(self, data: bytes) -> None:
        if self._deaf or (self._to_skip and not (data := self._skip(data))):
            return
        self._framing += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            ours = error.__context__
            self._refuse(ours if isinstance(ours, GemmserveError) else _not_http())
        else:
            if self._framing > self._head_limit:
                self._refuse(self._head_too_large(self._framing))

    def on_headers_complete(self) -> None:
        if self._framing > self._head_limit:  # it may be the body that made it so
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > self._head_limit:
                raise self._head_too_large(size)
        if len(self.pipeline) == _MAX_PIPELINED:
            raise GemmserveError("too many requests are pipelined", "overloaded")
        self._framing = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_body, self._body_bytes = True, 0
        # If it is refused, a client that awaits `100 Continue` may or may not send its body.
        if self.expect_100_continue or not self.cycle.keep_alive:
            self._close_after_answer()

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        self._body_bytes += len(body)
        cycle = self.cycle
        if cycle.response_complete:
            return
        if cycle is self._unwanted:  # the rest can wait until it has been refused
            self.flow.pause_reading()
            return
        # A lone piece is handed on as it is. Growing a bytearray would copy it twice more.
        if not cycle.body:
            cycle.body = body  # type: ignore[assignment]
        elif isinstance(cycle.body, bytearray):
            cycle.body += body
        else:
            cycle.body = bytearray().join((cycle.body, body))
        if len(cycle.body) > HIGH_WATER_LIMIT:
            self.flow.pause_reading()
        cycle.message_event.set()

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            if self.flow.read_paused and not self.pipeline:
                self.flow.resume_reading()  # or the client could leave unnoticed
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self._in_body and self.cycle.response_complete:
                length = dict(self.headers).get(b"content-length")
                self._to_skip = int(length) - self._body_bytes if length else 0
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answering is not None:
            self._drop_body()
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)

    def sweep(self, elapsed: float) -> None:
        """Called at intervals of `elapsed` seconds."""
        what, progress = awaited = self._waiting_for()
        self._waited = self._waited + elapsed if awaited == self._awaited else 0.0
        self._awaited, stall = awaited, self._settings.stall_timeout
        patience = {"request": _IDLE_TIMEOUT, "leftovers": min(_LINGER, stall)}.get(what, stall)
        if progress is None or self._waited < patience:
            return
        if what in ("head", "body"):
            message = f"the request's {what} stalled for {stall:g} s; send it again"
            self._refuse(GemmserveError(message, "timeout"))
        elif what == "reader":
            self.transport.abort()
        else:
            self.transport.close()

    def hang_up(self) -> None:
        """Closing a socket that has unread input resets it, and the client may lose its answer."""
        self.pipeline.clear()
        self.cycle = self._answering or self.cycle
        if not (self._in_body or self._deaf):
            self.transport.close()
        elif not self.transport.is_closing():
            self._deaf = True
            self.flow.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        cycle.scope[DROP_BODY] = self._drop_body  # type: ignore[literal-required]
        super()._start_asgi_task(cycle, app)

    def _drop_body(self) -> None:
        if self._answering is not None:
            self._answering.body = bytearray()
            self._unwanted = self._answering

    def _skip(self, data: bytes) -> bytes:
        """Returns what follows the body. Linux can drop the rest of it without copying it."""
        rest, self._to_skip = data[self._to_skip :], max(self._to_skip - len(data), 0)
        if self._to_skip and self.scheme == "http":
            plain = socket.socket(fileno=self.transport.get_extra_info("socket").fileno())
            with suppress(OSError):
                size, flags = min(self._to_skip, len(_VOID)), socket.MSG_TRUNC | socket.MSG_DONTWAIT
                self._to_skip -= plain.recv_into(_VOID, size, flags)
            plain.detach()
        if not self._to_skip:
            self.on_message_complete()
            self.parser = httptools.HttpRequestParser(self)
        return rest

    def _waiting_for(self) -> tuple[str, Hashable]:
        """What, and a value that changes with progress. That is None if the wait is our own."""
        cycle = self.cycle
        if unsent := self.transport.get_write_buffer_size():
            return "reader", (self._drains, unsent)
        if cycle is not None and not cycle.response_complete:
            held_up = self.pipeline or self.flow.read_paused or cycle.waiting_for_100_continue
            if self._in_body and not (held_up or self._deaf):
                return "body", (cycle, self._body_bytes // _PROGRESS)
            return "answer", None
        if self._in_body or self._deaf:
            return "leftovers", (cycle,)
        if self.scope is None:
            return "first request", ()
        return "request" if "method" in self.scope else "head", (cycle,)

    def _refuse(self, error: GemmserveError) -> None:
        """Gives up on the input, sends the answers that are owed, and closes."""
        self._deaf, cycle = True, self.cycle
        if cycle is not None and not cycle.response_complete:
            self._close_after_answer()
            if self._in_body:
                cycle.scope[FAULT] = error  # type: ignore[literal-required]
                cycle.message_event.set()
            return
        if not (self._in_body or self.transport.is_closing()):
            reply = error_reply(error)
            headers = [*self.server_state.default_headers, *reply.raw_headers]
            lines = [b"%s: %s\r\n" % header for header in headers]
            head = [STATUS_LINE[reply.status_code], *lines, b"connection: close\r\n\r\n"]
            self.transport.write(b"".join([*head, *reply.pieces]))
        self.hang_up()

    def _close_after_answer(self) -> None:
        self.cycle.keep_alive = False
        self.cycle.transport = _Lingering(self)  # type: ignore[assignment]

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(_not_http())
            return
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(
            b"".join([b"%s %s HTTP/%s\r\n" % (method, self.url, version), *lines, b"\r\n", rest])
        )

    def _head_too_large(self, size: int) -> GemmserveError:
        error = too_large("the request's head", size, self._head_limit, "max_header_size")
        return GemmserveError(str(error), "header_too_large")


class _Lingering:
    """The transport, as the last request of a connection sees it."""

    def __init__(self, connection: Connection) -> None:
        self.write = connection.transport.write
        self.is_closing = connection.transport.is_closing
        self.close = connection.hang_up


def _not_http() -> GemmserveError:
    return GemmserveError(
        "this is not valid HTTP/1.1; check the framing, and http:// against https://", "unreadable"
    )
