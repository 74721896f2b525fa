"""Takes new connections in bulk, and starts a few in each turn, probes first.

libuv takes one in each turn of the event loop. When turns are full of work and many clients arrive
together, a health probe would wait seconds behind them.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

_AT_ONCE = 8
_MOST_WAITING = 2048
_PAUSE = 0.5  # seconds, when there are no descriptors left

log = logging.getLogger("gemmserve")


class Acceptor:
    """Stands where uvicorn expects an `asyncio.Server`."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout: float,
        on_arrival: Callable[[], None],
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._on_arrival = on_arrival
        self._tls = tls
        self._handshake_timeout = handshake_timeout if tls else None
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._waiting: list[socket.socket] = []
        self._bulky: set[socket.socket] = set()  # those of them that are known not to be probes
        listener.setblocking(False)
        self._resuming: asyncio.Handle = self._loop.call_soon(self._resume)

    def close(self) -> None:
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)

    async def wait_closed(self) -> None:
        while self._waiting:
            self._waiting.pop().close()
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*self._starting, return_exceptions=True)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        idle = not self._waiting
        try:
            while len(self._waiting) < _MOST_WAITING:
                self._waiting.append(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            log.error("connections cannot be accepted", extra={"problem": error.strerror})
            self.close()
            self._resuming = self._loop.call_later(_PAUSE, self._resume)
        if idle:
            self._start_some()

    def _start_some(self) -> None:
        self._on_arrival()
        if len(self._waiting) > _AT_ONCE:
            self._waiting.sort(key=self._can_wait)
            self._loop.call_soon(self._start_some)
        for client in self._waiting[:_AT_ONCE]:
            self._bulky.discard(client)
            self._starting.add(task := self._loop.create_task(self._start(client)))
            task.add_done_callback(self._starting.discard)
        del self._waiting[:_AT_ONCE]

    def _can_wait(self, client: socket.socket) -> bool:
        """All but a GET, as far as can be told."""
        if client not in self._bulky:
            with suppress(OSError):
                if client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"G":
                    return False
                self._bulky.add(client)
        return True

    async def _start(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or failed its handshake
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol, client, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout
            )
