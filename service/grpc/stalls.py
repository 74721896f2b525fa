"""Ends the RPCs whose clients take too long to send a message, or to read one."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress

import grpc

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.rpc import Rpc

_TICK = 0.2  # seconds. A timer for each RPC would slow small requests


async def end_stalled(rpcs: dict[asyncio.Task[object], Rpc], port: int) -> None:
    """Runs until it is cancelled. `rpcs` are those in progress, by the tasks that serve them."""

    async def abort(task: asyncio.Task[object], rpc: Rpc) -> None:
        if not (task.done() or rpc.error) and rpc.read_by < time.monotonic():  # even now
            message = "the message took too long to come; retry, or raise --stall-timeout"
            with suppress(grpc.aio.BaseError):
                await rpc.abort(GemmserveError(message, "timeout"))

    async with asyncio.TaskGroup() as aborts:
        while True:
            await asyncio.sleep(_TICK)
            now, unread = time.monotonic(), set()
            for task, rpc in rpcs.items():
                if rpc.read_by < now:
                    aborts.create_task(abort(task, rpc))
                if rpc.written_by < now and not task.done():
                    unread.add(rpc.client())
            if unread:
                _disconnect(unread, port)


def _disconnect(clients: set[tuple[str, int]], port: int) -> None:
    """A status would wait behind the unread answer, and grpcio has no other way to end an RPC."""
    for name in os.listdir("/dev/fd"):
        with (
            suppress(OSError),
            socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as one,
        ):
            if isinstance(peer := one.getpeername(), tuple) and one.getsockname()[1] == port:
                host = peer[0].removeprefix("::ffff:")  # as a socket for both versions has IPv4
                if (host, peer[1]) in clients:
                    one.shutdown(socket.SHUT_RDWR)
