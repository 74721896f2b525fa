"""Answers on the bare socket: probes at once, and requests that there is no room for with 503.

A refusal through the event loop and the application interrupts a kernel several times, finds the
caches cold, and so takes most of a millisecond. Here it is three system calls, made for many
sockets together, on a beat. The beats keep to a share of the processor, so clients that retry at
once wait longer and cost no more. A socket stays until it brings a request that there is room for.
"""

from __future__ import annotations

import asyncio
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.http import framing
from gemmserve.service.http.site import Site
from gemmserve.service.http.sockets import discard, peek, peer
from gemmserve.service.http.stream import LINGER
from gemmserve.service.pacing import LONGEST_HOLD
from gemmserve.service.reply import RETRY_AFTER

BEAT = 0.05  # seconds
_USUAL_WORK, _MOST_WORK = 0.001, 0.008  # seconds in a beat; the most is for those held too long
_LARGEST_BODY = 4 << 20  # more would be slow to come, a beat at a time
# Who ignores Retry-After needs a queue that is only so full. Swapping places with those inside
# would cost a millisecond each time.
_FULL_FOR_THE_HASTY = 0.5


@dataclass(slots=True)
class Guest:
    client: socket.socket
    head: framing.Head
    left: int  # bytes of its request that the socket has yet to give up
    since: float = field(default_factory=time.perf_counter)
    cutoff: float = 0.0  # until when the rest of a refused request may keep coming


class Lobby:
    def __init__(
        self, site: Site, let_in: Callable[[socket.socket], None], on_their_way: Sized
    ) -> None:
        self._site = site
        self._let_in = let_in
        self._on_their_way = on_their_way  # were let in, but the application has yet to see them
        self._held: deque[Guest] = deque()
        self._refused: dict[int, Guest] = {}  # by descriptor, oldest first
        self._poll = select.poll()  # of the refused
        self._next_beat: asyncio.Handle | None = None
        self._open = True

    def receive(self, client: socket.socket, start: bytes, full: float = 1.0) -> bool:
        """Takes a socket whose unread input begins with `start`. True if it is held."""
        head, size = self._head_in(start)
        if head and self.would_hold(head, len(self._on_their_way), full):
            self.hold(Guest(client, head, size + (head.length or 0)))
            return True
        still_open = True
        if head and head.length == 0 and size == len(start) and self._is_probe(head):
            still_open = self._answer(Guest(client, head, size))
        if still_open:
            self._let_in(client)
        return False

    def would_hold(self, head: framing.Head, ahead: int = 0, full: float = 1.0) -> bool:
        if not (self._open and head.length) or head.length > _LARGEST_BODY or head.expects_continue:
            return False
        return self._site.app.fullness(head.scope, head.length, ahead) >= full

    def hold(self, guest: Guest) -> None:
        self._held.append(guest)
        self._next_beat = self._next_beat or asyncio.get_running_loop().call_soon(self._beat)

    def close(self) -> None:
        self._open = False
        if self._next_beat:
            self._next_beat.cancel()
        while self._held:
            self._refuse(self._held.popleft())
        for guest in list(self._refused.values()):
            self._see_out(guest).close()

    def _head_in(self, start: bytes) -> tuple[framing.Head | None, int]:
        with suppress(GemmserveError):  # its connection will find the same, and answer it
            if end := framing.END_OF_HEAD.search(start, 0, self._site.settings.max_header_size):
                return framing.read_head(start[: end.end()]), end.end()
        return None, 0

    def _is_probe(self, head: framing.Head) -> bool:
        return head.scope["method"] == "GET" and head.scope["path"] in self._site.app.probes

    def _beat(self) -> None:
        """The next is arranged first, so that an error does not end them all."""
        busy = self._held or self._refused
        self._next_beat = asyncio.get_running_loop().call_later(BEAT, self._beat) if busy else None
        start = time.perf_counter()
        for descriptor, _ in self._poll.poll(0):
            self._attend(self._refused[descriptor])
        self._see_out_quiet(start - LINGER)
        while self._held:
            overdue = self._held[0].since < start - LONGEST_HOLD
            self._refuse(self._held.popleft())
            if time.perf_counter() - start > (_MOST_WORK if overdue else _USUAL_WORK):
                break

    def _refuse(self, guest: Guest) -> None:
        if self._answer(guest):
            guest.since = time.perf_counter()
            guest.cutoff = guest.since + self._site.settings.stall_timeout
            self._refused[guest.client.fileno()] = guest
            self._poll.register(guest.client, select.POLLIN)

    def _answer(self, guest: Guest) -> bool:
        """Whether the socket is still open."""
        site, client, head = self._site, guest.client, guest.head
        if site.server.lame_duck or not self._open:
            guest.head = head = head._replace(keep_alive=False)
        scope = {**head.scope, "client": peer(client) if site.settings.access_log else None}
        answer = site.encode(site.app.answer_at_once(scope, guest.since), head.keep_alive)
        guest.left -= discard(client, guest.left)
        with suppress(OSError):
            sent = client.send(answer, socket.MSG_DONTWAIT)
            if sent == len(answer) and (guest.left or head.keep_alive):
                return True
        client.close()
        return False

    def _attend(self, guest: Guest) -> None:
        """Its socket has more of the refused request, or another one, or else has ended."""
        guest.left -= (dropped := discard(guest.client, guest.left))
        finished = not (guest.left or guest.head.keep_alive)
        if not (guest.left or finished) and (start := peek(guest.client)):
            hasty = time.perf_counter() - guest.since < RETRY_AFTER
            self.receive(self._see_out(guest), start, _FULL_FOR_THE_HASTY if hasty else 1.0)
        elif finished or not dropped:
            self._see_out(guest).close()
        elif guest.left and (now := time.perf_counter()) < guest.cutoff - LINGER:
            guest.since, descriptor = now, guest.client.fileno()
            self._refused[descriptor] = self._refused.pop(descriptor)  # now the newest

    def _see_out_quiet(self, before: float) -> None:
        """Those quiet since then become idle connections, unless they still owe some body."""
        while self._refused and (guest := next(iter(self._refused.values()))).since < before:
            if guest.left:
                self._see_out(guest).close()
            else:
                self._let_in(self._see_out(guest))

    def _see_out(self, guest: Guest) -> socket.socket:
        self._poll.unregister(guest.client)
        return self._refused.pop(guest.client.fileno()).client
