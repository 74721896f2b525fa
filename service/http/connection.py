"""What stands between a socket and uvicorn: the limits on heads and stalls, and the way of bodies.

uvicorn takes this class by its `http` option, and its own protocol is used only as any of asyncio's
is. That gets one whole head at a time. A body goes round it, straight into the buffer of its
request, since by way of ASGI it would be copied four more times.

What a request leaves of its body is thrown away here, even after the connection's last answer. To
close a socket with unread input resets it, and the client may lose that answer.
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
_FIRST_READ = 1 << 12  # which is all that a connection holds while it waits among the arrivals
_LONGEST_PAUSE = 5.0  # seconds, in a body that is being thrown away


def connections(settings: ServerSettings) -> Callable[..., Connection]:
    """Makes those of one server."""
    return partial(Connection, settings, Arrivals(), memoryview(bytearray(_READ_AHEAD)))


class _Outlet:
    """The transport as uvicorn sees it."""

    def __init__(self, transport: asyncio.Transport, framing: Framing) -> None:
        self.holds_next = False  # so that a head and a small body leave as one packet
        self.is_closed = False
        self._held = b""
        self._transport = transport
        self._framing = framing

    def write(self, data: bytes) -> None:
        if self.holds_next:
            self._held, self.holds_next = data, False
        else:
            self._transport.write(self._held + data if self._held else data)
            self._held = b""

    def close(self) -> None:
        """While a body is still coming, only our own half is closed."""
        self.is_closed = True
        if self._transport.is_closing():
            return
        if not self._framing.has_body:
            self._transport.close()
        elif self._transport.can_write_eof():
            self._transport.write_eof()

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
        self._uvicorn: asyncio.Protocol = cast(Any, AutoHTTPProtocol)(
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
        self._awaited = ""  # what the client was to do at the last tick
        self._waited = 0.0  # seconds, for that
        self._paused = 0.0  # seconds of those since it sent anything
        self._unsent = 0  # bytes, at the last tick

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._arrivals.accepted += 1
        self.outlet = _Outlet(self._transport, self.framing)
        self._uvicorn.connection_made(cast(asyncio.Transport, self.outlet))
        loop = asyncio.get_running_loop()  # all connections tick together, and so wake it once
        self._timer = loop.call_later(self._tick - loop.time() % self._tick, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.outlet.is_closed = True
        self._uvicorn.connection_lost(None)  # told of an error, it would keep its timer
        self._uvicorn = asyncio.Protocol()  # the two hold each other
        if self._call:
            self._call.abandon()
        self._wake(0)

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._waited = 0.0
        self._uvicorn.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch[:_FIRST_READ] if self._is_new else self._room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._room:
            self.framing.left -= nbytes
            self._wake(nbytes)
        elif self._has_request or nbytes <= _FIRST_READ:
            self._hold(self._scratch[:nbytes])
        else:  # what follows a head is copied once more, so the head goes first
            self._hold(self._scratch[:_FIRST_READ])
            self._hold(self._scratch[_FIRST_READ:nbytes])

    def _hold(self, data: memoryview) -> None:
        is_new, self._is_new, self._paused = self._is_new, False, 0.0
        self.framing.held += data
        if self._has_request:
            self._wake(0)
            if len(self.framing.held) >= _READ_AHEAD:
                self._transport.pause_reading()
        elif is_new and not self.framing.held.startswith((b"GET", b"HEAD")):
            self._transport.pause_reading()
            self._arrivals.join(self._go_on)
        else:
            self._go_on()

    def attend(self, call: Call) -> None:
        """The application calls this as it begins a request."""
        self._call = call
        if self.outlet.is_closed:
            call.abandon()

    async def read(self, seconds: float, room: memoryview | None = None) -> Bytes:
        """More of the body, or perhaps nothing. It is a memoryview only if it went into `room`."""
        if self.outlet.is_closed:
            raise has_left()
        if (chunk := self.framing.take_body()) or not self.framing.has_body:
            return chunk
        self._room = room and room[: self.framing.left]
        self._arrival = asyncio.get_running_loop().create_future()
        self._transport.resume_reading()
        try:
            async with asyncio.timeout(seconds):
                count = await self._arrival
        finally:
            self._room = self._arrival = None
        return room[:count] if room and count else self.framing.take_body()

    def end_request(self) -> None:
        """The application calls this once it has answered."""
        self._has_request, self._call, self._waited = False, None, 0.0
        self._go_on()

    def _go_on(self) -> None:
        """Throws away what is left of the last request, and then begins the next."""
        framing, transport = self.framing, self._transport
        if transport.is_closing():
            return
        try:
            if framing.has_body:
                framing.take_body()
        except GemmserveError:  # its request has had an answer, and must not get another
            self.outlet.close()
        try:
            if self.outlet.is_closed:
                self.outlet.close()
            elif framing.held and not framing.has_body and (head := framing.take_head()):
                self._uvicorn.data_received(head)
                self._has_request = not self.outlet.is_closed  # or uvicorn has refused it
        except GemmserveError as error:
            self._refuse(error)
        if not (self._has_request and len(framing.held) >= _READ_AHEAD):
            transport.resume_reading()

    def _wake(self, count: int) -> None:
        self._room = None
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(count)

    def _refuse(self, error: GemmserveError) -> None:
        """Answers a head that the application will never see."""
        reply = error_reply(error)
        lines = [
            f"HTTP/1.1 {reply.status_code} {HTTPStatus(reply.status_code).phrase}".encode(),
            *map(b": ".join, reply.raw_headers),
            b"connection: close\r\n",
        ]
        self._transport.write(b"\r\n".join([*lines, *reply.pieces]))
        self.framing.give_up()
        self.outlet.close()

    def _check(self) -> None:
        """Each tick: ends the connection if its client has kept it waiting for too long."""
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._check)
        transport, stall = self._transport, self._settings.stall_timeout
        unsent, is_closing = transport.get_write_buffer_size(), transport.is_closing()
        # TLS would wait 30 s for a farewell, which a client's idle connection never sends.
        if is_closing and not unsent and (below := transport.get_extra_info("socket")):
            with suppress(OSError), below.dup() as copy:
                copy.shutdown(socket.SHUT_RD)
        if unsent or is_closing:
            awaited = "read"
        elif self._has_request:  # which times its own body
            awaited = ""
        else:
            awaited = "body" if self.framing.has_body else "head" if self.framing.held else "begin"
        if awaited != self._awaited or unsent < self._unsent:
            self._waited = self._paused = 0.0
        if awaited == "read" and self._waited >= stall:
            transport.abort()
        elif awaited == "head" and self._waited >= stall:
            self._refuse(stalled("head", stall))
        elif awaited == "body" and (self._waited >= stall or self._paused >= _LONGEST_PAUSE):
            transport.close()
        elif awaited == "begin" and self._waited >= self._settings.idle_timeout:
            self.outlet.close()
        self._awaited, self._unsent = awaited, unsent
        self._waited += self._tick
        self._paused += self._tick
