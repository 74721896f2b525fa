"""One request in progress: its share of the memory, its deadline, and what there is to report."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from gemmserve.engine.errors import GemmserveError, shorten, too_large, too_late
from gemmserve.service.pipeline.memory import Budget
from gemmserve.service.pipeline.threads import Threads, Work

Result = TypeVar("Result")

STAGES = ("decode", "queue", "prepare", "transfer", "run", "encode")

_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()
_TEXT_IN_PLACE = 1 << 18  # bytes of JSON that cost less than a hand-over to a thread
_TEXT_IN_BULK = 1 << 22
_BYTES_PER_LETTER = 16  # of binary data that cost as much as one of text

log = logging.getLogger("gemmserve")


class Call:
    """Made by `Pipeline.begin`. Whoever began it must `release` it."""

    def __init__(self, budget: Budget, threads: Mapping[Work, Threads]) -> None:
        self.arrived = time.perf_counter()
        self.deadline = math.inf  # by the same clock
        self.label: str | None = None  # its `operator` in the metrics; None is not counted
        self.model = ""  # a stored model's name, and never just what a request says
        self.tokens = 0  # that a text model has run
        self.device = "none"
        self.kernel = ""  # the one that did most of the work, once a job has run
        self.digest = ""  # of the model and the stored weights that ran, in that order
        self.seconds = [0.0] * len(STAGES)
        self.on_abandoned: Callable[[], None] | None = None  # set while it has a job
        self._budget = budget
        self._threads = threads
        self.reserved = 0

    def reserve(self, nbytes: int) -> None:
        """Claims memory before it is used, until the answer has been sent."""
        budget = self._budget
        if budget.reserved + nbytes > budget.limit:
            if (total := self.reserved + nbytes) > budget.limit:
                raise too_large("this request", total, budget.limit, "max_in_flight_size")
            if total > budget.limit - budget.unused:  # so it would wait for them, however long
                cure = "close some, or raise --max-in-flight-size"
                message = f"open gRPC streams hold memory that this request needs; {cure}"
                raise GemmserveError(message, "overloaded")
            raise overloaded()
        self.reserved += nbytes
        budget.reserved += nbytes

    def reserve_at_most(self, nbytes: int, share: float = 1 / 2) -> None:
        """For what must stay possible at any size: it claims up to a share of the budget.

        More would stop all other requests, and would never be granted on a busy server.
        """
        most = int((self._budget.limit - self._budget.unused) * share)
        self.reserve(max(0, min(nbytes, most - self.reserved)))

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """`reserve_at_most`, for a while."""
        before = self.reserved
        self.reserve_at_most(nbytes)
        claimed = self.reserved - before
        try:
            yield
        finally:
            self.reserve(-min(claimed, self.reserved))  # the call may have been released

    @contextmanager
    def staying(self) -> Iterator[None]:
        """For a stream, which keeps what it has claimed for as long as its client likes."""
        self._budget.unused += (claimed := self.reserved)
        try:
            yield
        finally:
            self._budget.unused -= claimed

    def release(self) -> None:
        self._budget.reserved -= self.reserved
        self.reserved = 0

    async def offload(
        self, kind: Work, work: Callable[[], Result], accepted: bool = False
    ) -> Result:
        """Runs work on a thread.

        If it must wait for one, it may be refused, and is dropped when it is no longer wanted.
        Neither happens to work that belongs to something `accepted` before.
        """
        threads = self._threads[kind]
        if accepted or threads.free > 0:
            return await threads.submit(work)
        if threads.is_full:
            raise overloaded()

        def if_wanted() -> Result:
            if time.perf_counter() > self.deadline:
                raise too_late()
            return work()

        return await threads.submit(if_wanted)

    async def convert(
        self, work: Callable[[], Result], text: int = 0, binary: int = 0, accepted: bool = False
    ) -> Result:
        """Decodes or encodes so many bytes of text and binary data. A few need no thread."""
        size = text + binary // _BYTES_PER_LETTER
        if size <= _TEXT_IN_PLACE:
            return work()
        return await self.offload(Work.BULK if size > _TEXT_IN_BULK else Work.CODEC, work, accepted)

    def report(self, in_detail: bool = True) -> list[tuple[bytes, bytes]]:
        """The headers that tell what ran and where, and in detail how and for how long."""
        headers = [(b"gemmserve-model", self.model.encode())] if self.model else []
        if self.digest and (self.kernel or self.model):
            headers.append((b"gemmserve-digest", self.digest.encode()))
        if self.kernel:
            headers.append((b"gemmserve-device", self.device.encode()))
        if self.kernel and in_detail:
            headers += [
                (b"gemmserve-kernel", self.kernel.encode()),
                (b"server-timing", _TIMING % tuple([seconds * 1000 for seconds in self.seconds])),
            ]
        return headers

    def log(self, method: str, path: str, client: str | None, status: int, code: object) -> None:
        """Its line in the access log. A query or a header could hold scales or keys."""
        fields = {
            "method": method,
            "path": shorten(path, 200),
            "status": status,
            "code": code,
            "seconds": round(time.perf_counter() - self.arrived, 6),
            "client": client,
            "device": self.device,
            "digest": self.digest or None,
        }
        log.info("request", extra=fields)

    def abandon(self) -> None:
        """Its client has gone. A transport calls this, unless it cancels the request's task."""
        self.deadline = -math.inf
        if self.on_abandoned:
            self.on_abandoned()


def overloaded() -> GemmserveError:
    return GemmserveError("the server holds all the requests it can; retry shortly", "overloaded")
