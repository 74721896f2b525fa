"""What stands between a socket and uvicorn: the limits on heads and stalls, and the way of bodies.

uvicorn takes this class by its `http` option, and its own protocol is used only as any of asyncio's
is. That gets one whole head at a time. A body goes round it, straight into the buffer of its
request, since by way of ASGI it would be copied four more times.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.http.arrivals import Arrivals
from gemmserve.service.http.errors import error_reply, has_left, stalled
from gemmserve.service.http.framing import Framing
from gemmserve.service.pipeline.call import Call
from gemmserve.service.settings import ServerSettings

CONNECTION = "gemmserve.connection"  # its key in a scope's state

_READ_AHEAD = 1 << 18  # bytes that are read before a request asks for them
_FIRST_READ = 1 << 12
_LINGER = 2.0  # seconds for a client to read the connection's last words


def connections(settings: ServerSettings) -> Callable[..., Connection]:
    """Makes those of one server."""
    return partial(Connection, settings, Arrivals(), memoryview(bytearray(_READ_AHEAD)))


class _Outlet:
    """The transport as uvicorn sees it, which can send a head and a small body as one packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.holds_next = False
        self._held = b""
        self._transport = transport

    def write(self, data: bytes) -> None:
        if self.holds_next:
            self._held, self.holds_next = data, False
        elif self._held:
            self._transport.write(self._held + data)
            self._held = b""
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self,
        settings: ServerSettings,
        arrivals: Arrivals,
        scratch: memoryview,
        app_state: dict[str, Any],
        **rest: Any,
    ) -> None:
        self.framing = Framing(settings.max_header_size)
        self._uvicorn: asyncio.Protocol | None = cast(Any, AutoHTTPProtocol)(
            app_state={**app_state, CONNECTION: self}, **rest
        )
        self._settings = settings
        self._arrivals = arrivals
        self._scratch = scratch
        self._is_new = True  # until its first bytes
        self._tick = min(settings.stall_timeout / 2, settings.idle_timeout / 2, 1.0)
        self._has_request = False  # from its head until `end_request`
        self._call: Call | None = None  # that request's
        self._room: memoryview | None = None  # for the next bytes of its body
        self._arrival: asyncio.Future[int] | None = None  # how many went there
        self._waited = 0.0  # seconds that the client has kept us waiting
        self._unsent = 0  # bytes, at the last tick

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._arrivals.accepted += 1
        self.outlet = _Outlet(self._transport)
        cast(Any, self._uvicorn).connection_made(self.outlet)
        loop = asyncio.get_running_loop()  # all connections tick together, and so wake it once
        self._timer = loop.call_later(self._tick - loop.time() % self._tick, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._end(None)

    def pause_writing(self) -> None:
        if self._uvicorn:
            self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._waited = 0.0
        if self._uvicorn:
            self._uvicorn.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch[:_FIRST_READ] if self._is_new else self._room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._room:
            self.framing.left -= nbytes
            self._wake(nbytes)
        elif self._uvicorn:
            is_new, self._is_new = self._is_new, False
            if not (self._has_request or self.framing.held or self._scratch[0] in b"\r\n"):
                self._waited = 0.0  # a head begins
            self.framing.held += self._scratch[:nbytes]
            if self._has_request:
                self._wake(0)
                if len(self.framing.held) >= _READ_AHEAD:
                    self._transport.pause_reading()
            elif is_new and not self.framing.held.startswith((b"GET", b"HEAD")):
                self._transport.pause_reading()
                self._arrivals.join(self._go_on)
            else:
                self._begin_request()

    def attend(self, call: Call) -> None:
        """The application calls this as it begins a request."""
        self._call = call
        if not self._uvicorn:
            call.abandon()

    async def read(self, seconds: float, room: memoryview | None = None) -> Bytes:
        """More of the body, or perhaps nothing. It is a memoryview only if it went into `room`."""
        if (chunk := self._take()) or not self.framing.has_body:
            return chunk
        self._room = room and room[: self.framing.left]
        self._arrival = asyncio.get_running_loop().create_future()
        self._transport.resume_reading()
        try:
            async with asyncio.timeout(seconds):
                count = await self._arrival
        finally:
            self._room = self._arrival = None
        return room[:count] if room and count else self._take()

    def end_request(self) -> None:
        """The application calls this once it has answered."""
        self._has_request, self._call, self._waited = False, None, 0.0
        if self._uvicorn and self.framing.has_body:  # the application has given up on the rest
            self._transport.close()
        self._go_on()

    def _go_on(self) -> None:
        if self._uvicorn and not self._transport.is_closing():
            self._transport.resume_reading()
            if self.framing.held:
                self._begin_request()

    def _begin_request(self) -> None:
        try:
            if head := self.framing.take_head():
                self._has_request = True
                cast(asyncio.Protocol, self._uvicorn).data_received(head)
        except GemmserveError as error:
            self._refuse(error)

    def _take(self) -> Bytes:
        try:
            if self._uvicorn:
                return self.framing.take_body()
        except GemmserveError as error:
            self._refuse(error)
        raise has_left()

    def _wake(self, count: int) -> None:
        self._room = None
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(count)

    def _end(self, error: Exception | None) -> None:
        """For uvicorn and the application, the connection is over."""
        if self._uvicorn:
            self._uvicorn.connection_lost(error)
        self._uvicorn, self._has_request, self._waited = None, False, 0.0
        self.framing.held = bytearray()
        if self._call:
            self._call.abandon()
        self._wake(0)

    def _refuse(self, error: GemmserveError) -> None:
        """Closing at once would reset a client that is still sending, and lose it the answer."""
        self._end(error)
        reply = error_reply(error)
        lines = [
            f"HTTP/1.1 {reply.status_code} {HTTPStatus(reply.status_code).phrase}".encode(),
            *map(b": ".join, reply.raw_headers),
            b"connection: close\r\n",
        ]
        if not self._transport.is_closing():
            self._transport.write(b"\r\n".join([*lines, *reply.pieces]))
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                self._transport.write_eof()

    def _check(self) -> None:
        """Each tick: ends the connection if its client has kept it waiting for too long."""
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._check)
        transport, stall = self._transport, self._settings.stall_timeout
        unsent, is_closing = transport.get_write_buffer_size(), transport.is_closing()
        is_moving = unsent < self._unsent if unsent else self._has_request and not is_closing
        waited = 0.0 if is_moving else self._waited
        self._waited, self._unsent = waited + self._tick, unsent
        # TLS would wait 30 s for a farewell, which a client's idle connection never sends.
        if is_closing and (below := transport.get_extra_info("socket")):
            with suppress(OSError), below.dup() as copy:
                copy.shutdown(socket.SHUT_RD)
        if unsent or is_closing:
            if waited >= stall:
                transport.abort()
        elif self.framing.held:
            if waited >= stall:
                self._refuse(stalled("head", stall))
        elif waited >= (self._settings.idle_timeout if self._uvicorn else _LINGER):
            transport.close()
