"""What every request passes through: its id, the guard, its memory, errors and the count."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.requests import empty_receive
from starlette.types import Message, Receive, Scope, Send

from gemmserve.engine.errors import GemmserveError, shorten, too_late
from gemmserve.service.admission import Admission, overloaded
from gemmserve.service.exchange import Exchange, RepeatWork
from gemmserve.service.guard import Guard
from gemmserve.service.logs import request_id
from gemmserve.service.metrics import Metrics
from gemmserve.service.reply import JOINED_AT_MOST, Reply, error_reply
from gemmserve.service.settings import ServerSettings

Handler = Callable[[Exchange], Awaitable[Reply]]
Probe = Callable[[], Reply]
Peek = Callable[[], bytes | None]  # at a request's body, if it is still wanted
Repeat = Callable[[float, Peek], Awaitable[Reply | None]]  # given when the request arrived

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_REPEATING = 3e-5  # seconds to answer a repeated request, once it has run
_no_room = partial(error_reply, overloaded())

log = logging.getLogger("gemmserve")


class Front(FastAPI):
    """FastAPI, with a shortcut past its routing for the requests that compute.

    Its middleware, routing and dependency solving cost about 100 µs, which is as much as a small
    product. The same handlers are registered with FastAPI too, which documents them.
    """

    def __init__(
        self,
        settings: ServerSettings,
        guard: Guard,
        admission: Admission,
        metrics: Metrics,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.shortcuts: dict[str, Handler] = {}  # POST, by exact path
        self.probes: dict[str, Probe] = {}  # GET, likewise
        self._settings = settings
        self._guard = guard
        self.admission = admission
        self._logs_access = settings.access_log
        self._metrics = metrics
        self._id_pattern = secrets.token_hex(4).encode() + b"-%x"
        self._serials = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        exchange = scope["gemmserve"] = self._begin(scope, receive)
        status, cancelled = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"].append((b"x-request-id", exchange.id))
                if exchange.label:
                    self._metrics.count(exchange.label, exchange.device, status)
                    if status == 503 and not cancelled:  # the process would end before the hold
                        exchange.release()
                        await self.admission.refusals.hold()
            await send(message)

        try:
            self._guard.admit(exchange)
            shortcut = self.shortcuts.get(scope["path"]) if scope["method"] == "POST" else None
            application = await shortcut(exchange) if shortcut else super().__call__
            await application(scope, receive, send_with_id)
            if exchange.repeat and exchange.label and not self._is_personal(exchange.headers):
                allowed = exchange.deadline() - exchange.arrived
                scope["repeat"] = partial(self._repeat, exchange.repeat, exchange.label, allowed)
        except (Exception, asyncio.CancelledError) as error:
            refusal, cancelled = refuse(error), isinstance(error, asyncio.CancelledError)
            if not status:
                exchange.label = exchange.label or "other"
                await refusal(scope, receive, send_with_id)
        finally:
            exchange.release()
            del scope["gemmserve"]
            if self._logs_access:
                _log_access(exchange, status)

    def probe(self, path: str, **options: Any) -> Callable[[Probe], None]:
        """Like `get`, for a handler that never waits, and so can be called by `answer_probe`."""

        def register(answer: Probe) -> None:
            async def route() -> Reply:
                return answer()

            self.probes[path] = answer
            self.get(path, name=answer.__name__, description=answer.__doc__, **options)(route)
            self.head(path, include_in_schema=False)(route)

        return register

    def answer_probe(self, scope: Scope) -> Reply:
        return self._answer_at_once(scope, None, self.probes[scope["path"]])

    def turn_away(self, scope: Scope) -> tuple[Reply, Callable[[], bytes] | None]:
        """For a request that there is no room for.

        If the same head would get the same reply but for its id, the function counts one more such
        request, and returns that id.
        """
        label = self.operator_of(scope) or "other"
        reply = self._answer_at_once(scope, label, _no_room)

        def again() -> bytes:
            self._metrics.count(label, "none", 503)
            return self._new_id()

        personal = self._is_personal(dict(scope["headers"]))
        return reply, None if personal or reply.status_code != 503 else again

    def operator_of(self, scope: Mapping[str, Any]) -> str | None:
        path: str = scope["path"]
        computes = scope["method"] == "POST" and (path in self.shortcuts or path.endswith("/infer"))
        return path.rpartition("/")[2] if computes else None

    async def _repeat(
        self, work: RepeatWork, label: str, allowed: float, arrived: float, peek: Peek
    ) -> Reply | None:
        """Answers a request whose head is that of the one before, and so has passed every check.

        None if it must go through ASGI after all. Its body and its answer are too small, and held
        too briefly, to be worth claiming from a budget that has room for them.
        """
        budget, device = self.admission.budget, "none"
        if not peek() or budget.reserved + 2 * JOINED_AT_MOST > budget.limit:
            return None
        request_id.set(new_id := self._new_id())
        try:
            await self.admission.turns.take(_REPEATING)
            if time.perf_counter() - arrived > allowed:
                raise too_late()
            if not ((body := peek()) and (answer := await work(body))):
                return None
            reply, device = answer
        except (Exception, asyncio.CancelledError) as error:
            reply = refuse(error)
        reply.raw_headers.append((b"x-request-id", new_id))
        self._metrics.count(label, device, reply.status_code)
        return reply

    def _is_personal(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether a request leaves more behind than a count, so that no two are quite alike."""
        return self._logs_access or b"x-request-id" in headers

    def _answer_at_once(self, scope: Scope, label: str | None, answer: Probe) -> Reply:
        """Without the cost of ASGI."""
        exchange = self._begin(scope, empty_receive)
        try:
            self._guard.admit(exchange)
            reply = answer()
        except Exception as error:
            reply, label = refuse(error), "other"
        reply.raw_headers.append((b"x-request-id", exchange.id))
        if label:
            self._metrics.count(label, exchange.device, reply.status_code)
        if self._logs_access:
            _log_access(exchange, reply.status_code)
        request_id.set(b"")
        return reply

    def _begin(self, scope: Scope, receive: Receive) -> Exchange:
        exchange = Exchange(scope, receive, self._settings, self.admission)
        offered = exchange.headers.get(b"x-request-id")
        usable = offered is not None and _USABLE_ID.fullmatch(offered)
        exchange.id = offered if offered and usable else self._new_id()
        request_id.set(exchange.id)
        return exchange

    def _new_id(self) -> bytes:
        return self._id_pattern % next(self._serials)


def refuse(error: BaseException) -> Reply:
    if isinstance(error, GemmserveError):
        _let_go(error)
        return error_reply(error)
    if isinstance(error, MemoryError):
        _let_go(error)
        return error_reply(GemmserveError("the server is out of memory; retry", "out_of_memory"))
    if isinstance(error, asyncio.CancelledError):  # by a shutdown whose time has run out
        return error_reply(GemmserveError("the server is shutting down; retry", "draining"))
    log.error("a request failed", exc_info=error)
    return internal_error()


def _let_go(error: BaseException | None) -> None:
    """Its frames hold the body, in cycles that the collector may not visit for a long time."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def internal_error() -> Reply:
    message = "gemmserve failed; its log has the details, under this answer's X-Request-Id"
    return error_reply(GemmserveError(message, "internal"))


def _log_access(exchange: Exchange, status: int) -> None:
    """Without the query or any header, which could hold scales or keys."""
    scope = exchange.scope
    fields = {
        "method": scope["method"],
        "path": shorten(scope["path"], 200),
        "status": status,
        "seconds": round(time.perf_counter() - exchange.arrived, 6),
        "client": (scope["client"] or [None])[0],
        "device": exchange.device,
    }
    log.info("request", extra=fields)
