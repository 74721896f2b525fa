"""Takes new connections in bulk, and starts a few in each turn of those that the lobby lets in.

libuv takes one in each turn of the event loop. When turns are full of work and many clients arrive
together, a health probe would wait seconds behind them.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections import deque
from contextlib import suppress

from gemmserve.service.http.connection import Connection
from gemmserve.service.http.lobby import BEAT, Lobby
from gemmserve.service.http.site import Site
from gemmserve.service.http.sockets import peek

BACKLOG = 4096
_ACCEPTED_AT_ONCE, _STARTED_AT_ONCE = 512, 8
_MOST_WAITING = 2048
_PAUSE = 0.5  # seconds, when there are no descriptors left

log = logging.getLogger("gemmserve")


class Acceptor:
    """Stands where uvicorn expects an `asyncio.Server`."""

    def __init__(self, listener: socket.socket, site: Site, tls: ssl.SSLContext | None) -> None:
        self._listener = listener
        self._site = site
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._waiting: deque[socket.socket] = deque()
        self._lobby = Lobby(site, self._let_in, self._waiting)
        listener.setblocking(False)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # until its first bytes can tell what it is
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self._resuming: asyncio.Handle = self._loop.call_soon(self._resume)

    def close(self) -> None:
        """A connection that began after this would never be told of the shutdown."""
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)
        with suppress(OSError):  # closing the listener would reset those that it still holds
            for _ in range(BACKLOG):
                self._waiting.append(self._listener.accept()[0])
        self._lobby.close([self._waiting.popleft() for _ in range(len(self._waiting))])
        while self._waiting:  # those that the lobby could not judge, and let in again
            self._waiting.pop().close()
        for task in self._starting:
            self._loop.call_soon(task.cancel)  # once it has begun, and so will close its socket

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._starting, return_exceptions=True)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(seconds, self._resume)

    def _accept(self) -> None:
        crowded = False
        try:
            for _ in range(min(_ACCEPTED_AT_ONCE, _MOST_WAITING - len(self._waiting))):
                client, _ = self._listener.accept()
                crowded |= self._lobby.receive(client, b"" if self._tls else peek(client))
        except (BlockingIOError, ConnectionAbortedError):
            if crowded:  # it is cheaper to turn the next ones away together
                self._pause(BEAT / 2)
        except OSError as error:
            log.error("connections cannot be accepted", extra={"problem": error.strerror})
            self._pause(_PAUSE)

    def _let_in(self, client: socket.socket, first: bool = False) -> None:
        if not self._waiting:
            self._loop.call_soon(self._start_some)
        (self._waiting.appendleft if first else self._waiting.append)(client)

    def _start_some(self) -> None:
        for _ in range(min(len(self._waiting), _STARTED_AT_ONCE)):
            self._starting.add(task := self._loop.create_task(self._start(self._waiting.popleft())))
            task.add_done_callback(self._starting.discard)
        if self._waiting:
            self._loop.call_soon(self._start_some)

    async def _start(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or failed its handshake
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._site, self._lobby, None if self._tls else client),
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._site.settings.stall_timeout if self._tls else None,
            )
