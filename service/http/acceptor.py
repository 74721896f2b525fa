"""Takes new connections in bulk, and starts a few in each turn, probes first.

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

from gemmserve.service.http.connection import Connection, Site

_AT_ONCE = 4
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
        self._gets: deque[socket.socket] = deque()
        self._others: deque[socket.socket] = deque()
        listener.setblocking(False)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # until its first byte can tell what it is
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self._resuming: asyncio.Handle = self._loop.call_soon(self._resume)

    def close(self) -> None:
        """A connection that began after this would never be told of the shutdown."""
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)
        while waiting := self._gets or self._others:
            waiting.pop().close()
        for task in self._starting:
            task.cancel()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._starting, return_exceptions=True)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        idle = not (self._gets or self._others)
        try:
            while len(self._gets) + len(self._others) < _MOST_WAITING:
                client, _ = self._listener.accept()
                (self._gets if _is_a_get(client) else self._others).append(client)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            log.error("connections cannot be accepted", extra={"problem": error.strerror})
            self._loop.remove_reader(self._listener)
            self._resuming = self._loop.call_later(_PAUSE, self._resume)
        if idle:
            self._start_some()

    def _start_some(self) -> None:
        for waiting in (self._gets, self._others):
            for _ in range(min(len(waiting), _AT_ONCE)):
                self._starting.add(task := self._loop.create_task(self._start(waiting.popleft())))
                task.add_done_callback(self._starting.discard)
        if self._gets or self._others:
            self._loop.call_soon(self._start_some)

    async def _start(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or failed its handshake
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._site, None if self._tls else client),
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._site.settings.stall_timeout if self._tls else None,
            )


def _is_a_get(client: socket.socket) -> bool:
    try:
        return client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"G"
    except OSError:
        return False
