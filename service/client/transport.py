"""Blocking connections to a server, kept alive and shared among threads."""

from __future__ import annotations

import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gemmserve.service.client.calls import Call, Result
from gemmserve.service.client.http import BROKEN, Answer, Attempts, Server

Progress = Callable[[int], object]  # told the number of bytes that have been sent

_RECEIVED_AT_ONCE = 100_000  # under the size for which malloc maps fresh pages


class Transport:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[socket.socket] = []
        self._process = os.getpid()

    def send(self, call: Call[Result], progress: Progress | None = None) -> Result:
        if self._process != os.getpid():  # after a fork, we would read the parent's answers
            self.close()
            self._process = os.getpid()
        attempts = Attempts(self._server, call.method)
        while True:
            was_idle = bool(self._idle)
            try:
                answer = self._exchange(call, progress)
            except BROKEN as cause:
                self.close()  # the other idle connections are likely as dead as this one
                pause = attempts.after_break(cause, was_idle)
            else:
                if attempts.succeeded(answer):
                    return call.read(answer.body)
                pause = attempts.after_refusal(answer)
            time.sleep(pause)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _exchange(self, call: Call[Any], progress: Progress | None) -> Answer:
        connection, answer, sent = self._connection(), Answer(), 0
        try:
            # A server that refuses a large body says why before it has read it all.
            with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                for chunk in self._server.chunks(call):
                    connection.sendall(chunk)
                    if progress:
                        progress(sent := sent + len(chunk))
            while not answer.status:
                answer.feed(connection.recv(_RECEIVED_AT_ONCE))
            return answer
        finally:
            if answer.keep_alive:
                self._idle.append(connection)
            else:
                connection.close()

    def _connection(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        server = self._server
        connection = socket.create_connection((server.host, server.port), server.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.tls is None:
            return connection
        return server.tls.wrap_socket(connection, server_hostname=server.host)
