"""Ends the RPCs whose clients take too long to send a message, or to read one."""

from __future__ import annotations

import asyncio
import os
import socket
import stat
import time
from contextlib import suppress

import grpc

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.rpc import Rpc

_TICK = 0.2  # seconds. A timer for each RPC would slow small requests


async def end_stalled(rpcs: dict[asyncio.Task[object], Rpc], port: int) -> None:
    """Runs until it is cancelled. `rpcs` are those in progress, by the tasks that serve them."""

    async def abort(task: asyncio.Task[object], rpc: Rpc) -> None:
        await asyncio.sleep(0)  # the message may have come while the event loop was busy
        if not (task.done() or rpc.error) and rpc.read_by < time.monotonic():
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
                with suppress(OSError):  # out of descriptors, so it is left to the next tick
                    _disconnect(unread, port)


def _disconnect(clients: set[tuple[str, int]], port: int) -> None:
    """A status would wait behind the unread answer, and grpcio has no other way to end an RPC."""
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it has been closed meanwhile, or has no peer
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            with socket.socket(fileno=os.dup(number)) as one:
                if one.family == socket.AF_UNIX or one.getsockname()[1] != port:
                    continue
                host, its_port = one.getpeername()[:2]
                if (host.removeprefix("::ffff:"), its_port) in clients:  # IPv4 on an IPv6 socket
                    one.shutdown(socket.SHUT_RDWR)
