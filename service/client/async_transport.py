"""Connections to a server on an asyncio event loop, kept alive and shared among tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any, cast

from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.client.calls import Call, Result
from gemmserve.service.client.http import BROKEN, Answer, Attempts, Server

_MAX_CONNECTIONS = 128  # further calls wait, so that a large `gather` cannot overload a server


class AsyncTransport:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[_Connection] = []
        self._seats = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def send(self, call: Call[Result]) -> Result:
        self._follow_loop()
        attempts = Attempts(self._server, call.method)
        async with self._seats:
            while True:
                was_idle = bool(self._idle)
                try:
                    async with asyncio.timeout(self._server.timeout):
                        answer = await self._exchange(call)
                except BROKEN as cause:
                    self._drop_idle()  # they are likely as dead as this one
                    pause = attempts.after_break(cause, was_idle)
                else:
                    if attempts.succeeded(answer):
                        return call.read(answer.body)
                    pause = attempts.after_refusal(answer)
                await asyncio.sleep(pause)

    async def close(self) -> None:
        self._follow_loop()
        self._drop_idle()
        await asyncio.sleep(0)  # the loop closes the sockets in its next turn

    def _follow_loop(self) -> None:
        """Each `asyncio.run` has a loop of its own, and what belongs to an earlier one is dead."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._idle, self._seats = loop, [], asyncio.Semaphore(_MAX_CONNECTIONS)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    async def _exchange(self, call: Call[Any]) -> Answer:
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            answer = await connection.exchange(self._server.chunks(call))
        except BaseException:  # cancellation too: the server sees us go, and drops the work
            connection.transport.abort()
            raise
        if answer.keep_alive and connection.sent_all:
            self._idle.append(connection)
        else:
            connection.transport.abort()
        return answer

    async def _connect(self) -> _Connection:
        server, loop = self._server, asyncio.get_running_loop()
        return (
            await loop.create_connection(_Connection, server.host, server.port, ssl=server.tls)
        )[1]


class _Connection(asyncio.Protocol):
    """Reads while it writes: a server that refuses a large body says why before it has it all."""

    def __init__(self) -> None:
        self.sent_all = False
        self._paused = False
        self._chunks: Iterator[Bytes] = iter(())
        self._awaited: tuple[Answer, asyncio.Future[None]] | None = None

    async def exchange(self, chunks: Iterator[Bytes]) -> Answer:
        if self.transport.is_closing():
            raise ConnectionResetError("the server closed the connection")
        answer, done = self._awaited = Answer(), asyncio.get_running_loop().create_future()
        self._chunks, self.sent_all = chunks, False
        self._write()
        try:
            await done
        finally:
            self._awaited, self._chunks = None, iter(())
        return answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._write()

    def data_received(self, data: bytes) -> None:
        if self._awaited is None or self._awaited[1].done():
            self.transport.abort()
            return
        answer, done = self._awaited
        try:
            answer.feed(data)
        except BROKEN as error:
            done.set_exception(error)
        else:
            if answer.status:
                done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def _write(self) -> None:
        while not (self._paused or self.sent_all or self.transport.is_closing()):
            if (chunk := next(self._chunks, None)) is None:
                self.sent_all = True
            else:
                self.transport.write(chunk)
