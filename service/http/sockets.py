"""Calls on a bare socket. None of them waits, and an error counts as nothing found."""

from __future__ import annotations

import mmap
import select
import socket

_AT_ONCE = int(socket.MSG_DONTWAIT)
_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)
_DROP = int(socket.MSG_TRUNC | socket.MSG_DONTWAIT)
_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)  # the first is Linux's
_VOID = mmap.mmap(-1, 4 << 20)  # never read; on Linux, never written either


def peek(client: socket.socket) -> bytes:
    """Enough for a usual head."""
    try:
        return client.recv(4096, _PEEK)
    except OSError:
        return b""


def discard(client: socket.socket, most: int) -> int:
    """The number of bytes that were dropped."""
    try:
        return client.recv_into(_VOID, min(most, len(_VOID)), _DROP) if most else 0
    except OSError:
        return 0


def send(client: socket.socket, answer: bytes) -> bool:
    """Whether it all went."""
    try:
        return client.send(answer, _AT_ONCE) == len(answer)
    except OSError:
        return False


def has_left(client: socket.socket) -> bool:
    """Even if its request is still there to be read."""
    (poll := select.poll()).register(client, _CLOSED)
    return bool(poll.poll(0))


def peer(client: socket.socket) -> tuple[str, int] | None:
    try:
        host, port, *_ = client.getpeername()
    except OSError:
        return None
    return host, port
