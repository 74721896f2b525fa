"""What every request passes through: its id, the guard, its memory, errors and the count."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.service.admission import Admission
from gemmserve.service.exchange import Exchange
from gemmserve.service.guard import Guard
from gemmserve.service.logs import request_id
from gemmserve.service.metrics import Metrics
from gemmserve.service.reply import Reply, error_reply
from gemmserve.service.settings import ServerSettings

Handler = Callable[[Exchange], Awaitable[Reply]]

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")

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
        exchange = scope["gemmserve"] = Exchange(scope, receive, self._settings, self.admission)
        offered = exchange.headers.get(b"x-request-id")
        usable = offered is not None and _USABLE_ID.fullmatch(offered)
        exchange.id = offered if offered and usable else self._id_pattern % next(self._serials)
        request_id.set(exchange.id)
        status, held = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, held
            if not status:
                status = message["status"]
                message["headers"].append((b"x-request-id", exchange.id))
                if exchange.label:
                    self._metrics.count(exchange.label, exchange.device, status)
                    if status == 503:
                        exchange.release()
                        held = await self.admission.refusals.hold()
            await send(message)

        try:
            self._guard.admit(exchange)
            shortcut = self.shortcuts.get(scope["path"]) if scope["method"] == "POST" else None
            application = await shortcut(exchange) if shortcut else super().__call__
            await application(scope, receive, send_with_id)
        except (Exception, asyncio.CancelledError) as error:
            refusal = refuse(error)
            if not status:
                exchange.label = exchange.label or "other"
                await refusal(scope, receive, send_with_id)
        finally:
            exchange.release()
            del scope["gemmserve"]
            if self._logs_access:
                _log_access(exchange, status)
        if held:
            await self.admission.refusals.rest()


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
