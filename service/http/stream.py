"""A socket's bytes, read no further ahead than they are wanted, and with limited patience.

No wait sets a timer. The server calls `sweep` twice a second instead.
"""

from __future__ import annotations

import asyncio
import math
import socket
from contextlib import suppress
from typing import cast

from gemmserve.service.http.sockets import discard

READ_AHEAD = 1 << 16  # enough for a head with a small body
PROGRESS = 1 << 16  # bytes of a body that count as not stalling, so that a trickle does
LINGER = 5.0  # seconds for which the rest of a refused request may pause


class Stream(asyncio.BufferedProtocol):
    """For one task at a time. Its waits raise `EOFError` or `TimeoutError`."""

    transport: asyncio.Transport

    def __init__(self, plain: socket.socket | None, landing: memoryview, stall: float) -> None:
        """`plain` is the socket, unless it carries TLS. A loop's streams may share `landing`."""
        self.unread = b""
        self.lost = asyncio.Event()
        self.congested = False
        self.stall = stall
        self.plain = plain
        self._landing = landing
        self._room: memoryview | None = None  # what `fill` still lacks
        self._waiter: asyncio.Future[None] | None = None
        self.allow(stall)
        self._written = self._sent = 0
        self._stuck = 0.0  # seconds for which `_sent` has not grown

    def allow(self, seconds: float, per: float = math.inf, pause: float = math.inf) -> None:
        """From now on, input may be awaited for so long in all, or for each `per` bytes.

        No single wait may be longer than `pause`.
        """
        self._longest_pause, self._paused = pause, 0.0
        self._patience, self._per, self._waited, self._received = seconds, per, 0.0, 0

    def take(self, size: int) -> bytes:
        taken, self.unread = self.unread[:size], self.unread[size:]
        return taken

    async def more(self) -> None:
        """Waits for input."""
        self.transport.resume_reading()
        await self._wait()

    async def fill(self, room: memoryview) -> None:
        """What has yet to arrive is received straight into `room`."""
        start = self.take(len(room))
        room[: len(start)], self._room = start, room[len(start) :]
        try:
            while self._room:
                await self.more()
        finally:
            self._room = None

    async def skip(self, size: int) -> None:
        self.allow(self.stall, pause=LINGER)
        while size:
            size -= len(self.take(size))
            if self.plain:
                size -= discard(self.plain, size)
            if size:
                await self.more()

    def listen_for_the_end(self) -> None:
        """Only a socket that is being read tells when its client has left."""
        if len(self.unread) < READ_AHEAD:
            self.transport.resume_reading()

    def write(self, data: bytes | memoryview) -> None:
        if not self.transport.is_closing():
            self._written += len(data)
            self.transport.write(data)

    async def drain(self) -> None:
        with suppress(EOFError):
            while self.congested:
                await self._wait()

    def sweep(self, elapsed: float) -> None:
        """Cuts off a reader that has stalled, or ends a wait for input that has lasted too long."""
        if unsent := self.transport.get_write_buffer_size():
            sent = self._written - unsent
            self._stuck, self._sent = self._stuck + elapsed if sent == self._sent else 0.0, sent
            if self._stuck >= self.stall:
                self.transport.abort()
        elif self.transport.is_closing():
            self._hurry_close(elapsed)
        elif self._waiter and not (self._waiter.done() or self.congested):
            if self._received >= self._per:
                self.allow(self._patience, self._per, self._longest_pause)
            elif self._waited >= self._patience or self._paused >= self._longest_pause:
                self._waiter.set_exception(TimeoutError())
            else:
                self._waited += elapsed
                self._paused += elapsed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room or self._landing

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        self._paused = 0.0
        if self._room:
            self._room = self._room[nbytes:]
        else:
            self.unread += self._landing[:nbytes]
            if len(self.unread) >= READ_AHEAD:
                self.transport.pause_reading()
        if not self._room:
            self._wake()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.plain = None
        self.lost.set()
        self._wake()

    def _hurry_close(self, elapsed: float) -> None:
        """TLS would wait 30 s for a farewell, which a client's idle connection never sends.

        A plain socket is left alone, since the lobby may be keeping it open.
        """
        self._stuck += elapsed
        if self._stuck > self.stall:  # the last of an answer lies below TLS, and is not being read
            self.transport.abort()
        elif not self.plain and (below := self.transport.get_extra_info("socket")):
            with suppress(OSError), below.dup() as copy:
                copy.shutdown(socket.SHUT_RD)

    async def _wait(self) -> None:
        if self.lost.is_set():
            raise EOFError
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
