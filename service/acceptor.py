"""Takes new connections in bulk.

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

_AT_ONCE = 32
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
        listener.setblocking(False)
        self._resuming: asyncio.Handle = self._loop.call_soon(self._resume)

    def close(self) -> None:
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)

    async def wait_closed(self) -> None:
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*self._starting, return_exceptions=True)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        self._on_arrival()
        for _ in range(_AT_ONCE):
            if not self._accept_one():
                break

    def _accept_one(self) -> bool:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError as error:
            log.error("connections cannot be accepted", extra={"problem": error.strerror})
            self.close()
            self._resuming = self._loop.call_later(_PAUSE, self._resume)
            return False
        self._starting.add(task := self._loop.create_task(self._start(client)))
        task.add_done_callback(self._starting.discard)
        return True

    async def _start(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or failed its handshake
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol, client, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout
            )
