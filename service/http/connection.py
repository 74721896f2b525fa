"""The limits that uvicorn lacks and no application can see: on heads, pipelining and readers.

This is uvicorn's protocol, given to it by its `http` option. What it overrides are the callbacks of
asyncio and of httptools, and the wording of a 400.
"""

from __future__ import annotations

import asyncio
import re
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.http.errors import error_reply, head_too_large, stalled
from gemmserve.service.pipeline.call import overloaded
from gemmserve.service.settings import ServerSettings

CONNECTION = "gemmserve.connection"  # its key in a scope's state

_MOST_PIPELINED = 64
_LINGER = 2.0  # seconds for a client to read the connection's last words
# Java's client and curl offer HTTP/2 this way, and httptools would then skip their body.
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class _Wire:
    """A transport that drops what is written too late.

    Uvicorn tells only the last of several pipelined requests that their connection has ended.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.written = 0
        self.has_ended = False
        self.is_closing = transport.is_closing
        self._transport = transport

    def write(self, data: bytes) -> None:
        if not (self.has_ended or self.is_closing()):
            self.written += len(data)
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    def __init__(self, settings: ServerSettings, app_state: dict[str, Any], **rest: Any) -> None:
        # Weakly, or a closed connection and what it has read would wait for the collector.
        super().__init__(app_state={**app_state, CONNECTION: weakref.proxy(self)}, **rest)
        self.in_body = False  # whether more of one is to come
        self.sink: Callable[[bytes], None] | None = None  # takes the rest of this body, if set
        self._settings = settings
        self._tick = min(settings.stall_timeout / 2, settings.idle_timeout / 2, 1.0)
        self._open = 0  # requests whose heads have come and that are not yet over
        self._in_head = False
        self._unparsed = 0  # bytes since a head was last completed, or a body last grew
        self._waited = 0.0  # seconds that the client has kept us waiting
        self._sent = 0  # bytes, at the last tick
        self._last_words: GemmserveError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = _Wire(cast(asyncio.Transport, transport))
        super().connection_made(cast(asyncio.Transport, self._wire))
        loop = asyncio.get_running_loop()  # all connections tick together, and so wake it once
        self._timer = loop.call_later(self._tick - loop.time() % self._tick, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.sink = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._last_words:
            return
        if not self.in_body and (offer := _UPGRADE.search(data, 0, data.find(b"\r\n\r\n"))):
            data = b"%s\r\nx-%s" % (data[: offer.start()], data[offer.start() + 2 :])
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > (limit := self._settings.max_header_size):
            self._refuse(head_too_large(self._unparsed, limit))

    def on_message_begin(self) -> None:
        self._in_head = True
        if not self._open:
            self._waited = 0.0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._open == _MOST_PIPELINED:
            self._refuse(error := overloaded())
            raise error  # which stops the parser
        super().on_headers_complete()
        self._open += 1
        self._in_head, self.in_body, self._unparsed = False, True, 0

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        (self.sink or super().on_body)(body)

    def on_message_complete(self) -> None:
        self.in_body, self.sink, self._unparsed = False, None, 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        message = "this is not valid HTTP/1.1; check the framing, and http:// against https://"
        self._refuse(GemmserveError(message, "unreadable"))

    def end_request(self) -> None:
        """The application calls this when it is done with one."""
        self._open -= 1
        self._waited = 0.0
        if self.in_body and not self._open:  # the application has given up on the rest
            self._wire.close()
        elif self._last_words:
            self._refuse(self._last_words)

    def _refuse(self, error: GemmserveError) -> None:
        """Ends the connection with an error, once the requests before it have their answers."""
        self._last_words = self._last_words or error
        if self._open > self.in_body or self._wire.has_ended or self._wire.is_closing():
            return
        reply = error_reply(self._last_words)
        lines = [
            f"HTTP/1.1 {reply.status_code} {HTTPStatus(reply.status_code).phrase}".encode(),
            *map(b": ".join, reply.raw_headers),
            b"connection: close\r\n",
        ]
        self._wire.write(b"\r\n".join([*lines, *reply.pieces]))
        self._wire.has_ended, self._waited = True, 0.0
        # Closing at once would reset a client that is still sending, and lose it the answer.
        self._wire.resume_reading()
        if self._wire.can_write_eof():
            self._wire.write_eof()

    def _check(self) -> None:
        """Each tick: ends the connection if its client has kept it waiting for too long."""
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._check)
        stall, unsent = self._settings.stall_timeout, self._wire.get_write_buffer_size()
        is_working = self._open and not (unsent or self._wire.has_ended)
        sent = self._wire.written - unsent
        waited = 0.0 if is_working or (unsent and sent > self._sent) else self._waited
        self._waited, self._sent = waited + self._tick, sent
        if unsent or self._wire.is_closing():
            self._stop_reading()
            if waited >= stall:
                self._wire.abort()
        elif self._wire.has_ended:
            if waited >= _LINGER:
                self._wire.close()
        elif self._in_head and waited >= stall:
            self._refuse(stalled("head", stall))
        elif not self._in_head and waited >= self._settings.idle_timeout:
            self._wire.close()

    def _stop_reading(self) -> None:
        """TLS would wait 30 s for a farewell, which a client's idle connection never sends."""
        if self._wire.is_closing() and (below := self._wire.get_extra_info("socket")):
            with suppress(OSError), below.dup() as copy:
                copy.shutdown(socket.SHUT_RD)
