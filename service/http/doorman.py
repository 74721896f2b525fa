"""Judges a request by its first bytes, and words the answers that need no connection."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.admission import form_in
from gemmserve.service.http import framing
from gemmserve.service.http.site import Site
from gemmserve.service.http.sockets import peer

_LARGEST_BODY = 4 << 20  # more would be slow to throw away, a turn at a time


@dataclass(slots=True)
class Verdict:
    """On every request that has the same opening."""

    head: framing.Head
    size: int  # of all that the socket holds or will hold of it
    opening: bytes = b""
    fullness: float = 0.0  # from 1 on, there is no room for it
    next_refusal: Callable[[], bytes] | None = None  # the same, under a new request id


class Doorman:
    def __init__(self, site: Site, on_their_way: Sized) -> None:
        self._site = site
        self._on_their_way = on_their_way  # were let in, but the application has yet to see them
        self._verdicts: dict[bytes, Verdict] = {}

    def fullness(self, head: framing.Head, body_start: bytes, ahead: int = 0) -> float:
        """That of `Admission`, or 0 for a request that only the application can refuse."""
        if not head.length or head.length > _LARGEST_BODY or head.expects_continue:
            return 0.0
        app = self._site.app
        fullness = app.admission.fullness((head.scope["path"], head.length), body_start, ahead)
        return fullness if fullness and app.operator_of(head.scope) else 0.0

    def judge(self, start: bytes) -> Verdict | None:
        """None if `start` does not hold a whole and valid head."""
        if end := framing.END_OF_HEAD.search(start, 0, self._site.settings.max_header_size):
            with suppress(GemmserveError):  # its connection will find the same, and answer it
                head = framing.read_head(text := start[: end.end()])
                body_start = start[len(text) :]
                fullness = self.fullness(head, body_start, len(self._on_their_way))
                opening = text + form_in(body_start) if body_start else b""  # or any form fits
                return Verdict(head, len(text) + (head.length or 0), opening, fullness)
        return None

    def recall(self, start: bytes, likely: bytes) -> Verdict | None:
        """Like `judge`, but no dearer than a comparison if it opens as is `likely`."""
        if start.startswith(likely) and likely in self._verdicts:
            return self._verdicts[likely]
        verdict = self.judge(start)
        return self._verdicts.get(verdict.opening, verdict) if verdict else None

    def forget(self) -> None:
        self._verdicts.clear()

    def is_probe(self, head: framing.Head) -> bool:
        method, path = head.scope["method"], head.scope["path"]
        return method == "GET" and path in self._site.app.probes and head.length == 0

    def answer_probe(self, client: socket.socket, head: framing.Head, keep_alive: bool) -> bytes:
        return self._site.encode(self._site.app.answer_probe(self._scope(client, head)), keep_alive)

    def refuse(self, client: socket.socket, verdict: Verdict, keep_alive: bool) -> bytes:
        if verdict.next_refusal and keep_alive:
            return verdict.next_refusal()
        reply, again = self._site.app.turn_away(self._scope(client, verdict.head))
        answer = self._site.encode(reply, keep_alive)
        if again and keep_alive and verdict.opening:
            around_id = answer.split(dict(reply.raw_headers)[b"x-request-id"])
            verdict.next_refusal = lambda: again().join(around_id)
            self._verdicts[verdict.opening] = verdict
        return answer

    def _scope(self, client: socket.socket, head: framing.Head) -> dict[str, Any]:
        return {**head.scope, "client": peer(client) if self._site.settings.access_log else None}
