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
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from gemmserve.service.http import framing
from gemmserve.service.http.doorman import Doorman, Verdict
from gemmserve.service.http.site import Site
from gemmserve.service.http.sockets import discard, has_left, peek, send
from gemmserve.service.http.stream import LINGER, PROGRESS

BEAT = 0.05  # seconds
_ROUND = 0.5  # seconds in which all who wait should have had their turn
_REFUSING, _CATCHING_UP, _ADMITTING = 0.001, 0.002, 0.01  # processor seconds in a beat
# In a full queue, one who enters soon sends another out here, which costs as much as ten refusals.
# Each such arrival is a debt that the beats pay off. Until then, only a roomy queue is entered.
_PAID_PER_BEAT, _MOST_DEBT, _ROOMY = 2, 100, 0.5
_RELEASED_AT_ONCE = 32  # quiet sockets, which then stand in line with new ones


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
        self._debt = 0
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
        self._debt = min(self._debt + 1, _MOST_DEBT)

    def close(self, latecomers: Iterable[socket.socket]) -> None:
        """Every request that waits is refused, and theirs too."""
        self._open = False
        for client in latecomers:
            self._hold(_Guest(client))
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
        self._debt = max(self._debt - _PAID_PER_BEAT, 0) if self._guests else 0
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
            if not verdict or self._may_enter(verdict.fullness):
                if has_left(client := self._see_out(guest)):
                    client.close()
                else:
                    self._let_in(
                        client, first=bool(verdict and self._doorman.is_probe(verdict.head))
                    )
                return True
            stays = self._refuse(guest, verdict)
        else:
            stays = False
        if stays and (guest.left or guest.keep_alive):
            self._keep(guest)
        else:
            self._see_out(guest).close()
        return False

    def _may_enter(self, fullness: float) -> bool:
        return self._open and fullness < (_ROOMY if self._debt else 1)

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
        for guest in list(islice(self._guests.values(), _RELEASED_AT_ONCE)):
            if guest.heard >= before:
                break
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
