"""Answers on the bare socket: probes at once, and requests that there is no room for with 503.

A refusal through the event loop and the application interrupts a kernel several times, finds the
caches cold, and so takes most of a millisecond. Here it is three system calls, made for many
sockets together, on a beat. The beats keep to a share of the processor, so clients that retry at
once wait longer and cost no more. A socket stays until it brings a request that there is room for.
"""

from __future__ import annotations

import asyncio
import math
import selectors
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Protocol

from gemmserve.service.http import framing
from gemmserve.service.http.doorman import Doorman, Verdict
from gemmserve.service.http.site import Site
from gemmserve.service.http.sockets import discard, has_left, peek, send
from gemmserve.service.http.stream import LINGER, PROGRESS
from gemmserve.service.reply import RETRY_AFTER

BEAT = 0.05  # seconds
_ROUND = 0.5  # seconds in which all who wait should have had their turn
_REFUSING, _CATCHING_UP, _ADMITTING = 0.001, 0.002, 0.01  # processor seconds in a beat
# In a queue that is fuller than this, one who enters soon sends another out here, and such a swap
# costs as much as ten refusals. So a beat allows only a few, to those who heeded Retry-After.
_ROOMY, _SWAPS = 0.5, 2


class LetIn(Protocol):
    def __call__(self, client: socket.socket, first: bool = False) -> None: ...


@dataclass(slots=True)
class _Guest:
    client: socket.socket
    opening: bytes = b""  # of its last request
    unanswered: Verdict | None = None  # on a request whose head has left the socket
    left: int = 0  # bytes of an answered request that the socket has yet to give up
    keep_alive: bool = True
    refused: float = -math.inf
    heard: float = field(default_factory=time.perf_counter)


class Lobby:
    def __init__(self, site: Site, let_in: LetIn, on_their_way: Sized) -> None:
        self._site = site
        self._let_in = let_in
        self._doorman = Doorman(site, on_their_way)
        self._guests = OrderedDict[socket.socket, _Guest]()  # the longest unheard first
        self._selector = selectors.DefaultSelector()
        self._unanswered: list[_Guest] = []  # are in the next round, even if they send no more
        self._round: deque[_Guest] = deque()
        self._round_began, self._turns_per_beat = 0.0, 0.0
        self._swaps_left = 0  # in this beat
        self._next_beat: asyncio.Handle | None = None
        self._last_opening = b""  # of a new socket that was held
        self._open = True

    def receive(self, client: socket.socket, start: bytes) -> bool:
        """Takes a new socket whose unread input begins with `start`. True if it is held."""
        verdict = self._doorman.recall(start, self._last_opening)
        if verdict and verdict.fullness >= 1:
            self._last_opening = verdict.opening
            self._hold(_Guest(client, verdict.opening))
            return True
        if verdict and verdict.size == len(start) and self._doorman.is_probe(verdict.head):
            keep_alive = self._keeps_alive(verdict.head)
            discard(client, len(start))
            answer = self._doorman.answer_probe(client, verdict.head, keep_alive)
            if send(client, answer) and keep_alive:
                self._let_in(client, first=True)  # or its next probe would wait behind the crowd
            else:
                client.close()
        else:
            self._let_in(client)
        return False

    def would_hold(self, head: framing.Head, body_start: bytes) -> bool:
        return self._open and self._doorman.fullness(head, body_start) >= 1

    def take_over(self, client: socket.socket, head: framing.Head, left: int) -> None:
        """From a connection that has read all but `left` bytes of a request."""
        self._hold(guest := _Guest(client, unanswered=Verdict(head, left)))
        self._unanswered.append(guest)

    def close(self) -> None:
        """Every request that waits is refused."""
        self._open = False
        if self._next_beat:
            self._next_beat.cancel()
        self._finish_round()
        self._begin_round()
        self._finish_round()
        for guest in list(self._guests.values()):
            self._see_out(guest).close()
        self._selector.close()

    def _hold(self, guest: _Guest) -> None:
        self._selector.register(guest.client, selectors.EVENT_READ, guest)
        self._guests[guest.client] = guest
        self._next_beat = self._next_beat or asyncio.get_running_loop().call_soon(self._beat)

    def _beat(self) -> None:
        """The next is arranged first, so that an error does not end them all."""
        loop = asyncio.get_running_loop()
        self._next_beat = loop.call_later(BEAT, self._beat) if self._guests else None
        start, turns = time.thread_time(), 0
        self._doorman.forget()
        self._swaps_left = _SWAPS
        if not self._round:
            self._begin_round()
        while self._round:
            found_room = self._attend(self._round.popleft())
            behind = (turns := turns + 1) < self._turns_per_beat
            most = _ADMITTING if found_room else _CATCHING_UP if behind else _REFUSING
            if time.thread_time() - start > most:
                break

    def _begin_round(self) -> None:
        self._see_out_quiet(self._round_began - LINGER)  # whoever had input then has been heard
        ready = (key.data for key, _ in self._selector.select(0) if not key.data.unanswered)
        self._round, self._unanswered = deque([*self._unanswered, *ready]), []
        self._round_began = time.perf_counter()
        self._turns_per_beat = len(self._round) * BEAT / _ROUND

    def _finish_round(self) -> None:
        while self._round:
            self._attend(self._round.popleft())

    def _attend(self, guest: _Guest) -> bool:
        """It awaits its answer, or sends more of a refused request, or another one, or has left.

        True if there was room for it.
        """
        if guest.unanswered:
            stays = self._refuse(guest, guest.unanswered)
        elif guest.left:
            guest.left -= (dropped := discard(guest.client, guest.left))
            # Long rounds can make a quick client late, but then it has sent plenty.
            trickles = guest.left and dropped < PROGRESS and self._is_late(guest)
            stays = dropped > 0 and not trickles
        elif start := peek(guest.client):
            verdict = self._doorman.recall(start, guest.opening)
            if not verdict or self._may_enter(guest, verdict.fullness):
                if has_left(client := self._see_out(guest)):
                    client.close()
                else:
                    self._let_in(client)
                return True
            stays = self._refuse(guest, verdict)
        else:
            stays = False
        if stays and (guest.left or guest.keep_alive):
            self._keep(guest)
        else:
            self._see_out(guest).close()
        return False

    def _may_enter(self, guest: _Guest, fullness: float) -> bool:
        if fullness >= 1 or not self._open:
            return False
        if fullness < _ROOMY:
            return True
        swaps = self._swaps_left > 0 and self._round_began - guest.refused >= RETRY_AFTER
        self._swaps_left -= swaps
        return swaps

    def _refuse(self, guest: _Guest, verdict: Verdict) -> bool:
        """Whether the socket took the answer."""
        guest.opening, guest.unanswered, guest.refused = verdict.opening, None, time.perf_counter()
        guest.keep_alive = self._keeps_alive(verdict.head)
        guest.left = verdict.size - discard(guest.client, verdict.size)
        return send(guest.client, self._doorman.refuse(guest.client, verdict, guest.keep_alive))

    def _keeps_alive(self, head: framing.Head) -> bool:
        return head.keep_alive and self._open and not self._site.server.lame_duck

    def _see_out_quiet(self, before: float) -> None:
        """Those quiet since then become idle connections, unless they still owe some body."""
        while self._guests and (guest := next(iter(self._guests.values()))).heard < before:
            if not guest.left:
                self._let_in(self._see_out(guest))
            elif self._is_late(guest):
                self._see_out(guest).close()
            else:  # a crowded network drops packets, and TCP then backs off for many seconds
                self._keep(guest)

    def _is_late(self, guest: _Guest) -> bool:
        return bool(self._round_began - guest.refused > self._site.settings.stall_timeout)

    def _keep(self, guest: _Guest) -> None:
        guest.heard = time.perf_counter()
        self._guests.move_to_end(guest.client)

    def _see_out(self, guest: _Guest) -> socket.socket:
        self._selector.unregister(guest.client)
        return self._guests.pop(guest.client).client
