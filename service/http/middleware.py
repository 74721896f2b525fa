"""What every HTTP request passes through: its id, the guard, errors, the count and the log."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import secrets
import time

from fastapi import APIRouter
from starlette.types import Receive, Scope, Send

from gemmserve.engine.errors import shorten
from gemmserve.service.http.errors import error_reply, explain
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.guard import Guard
from gemmserve.service.http.router import EXCHANGE
from gemmserve.service.logs import request_id
from gemmserve.service.pipeline.call import STAGES, Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire.reply import Reply

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()
_JOINED_AT_MOST = 1 << 16  # bytes of an answer that cost less to copy than to send in pieces
_CHUNK = 1 << 20  # what one slow reader can make the server buffer
_LAST_WORDS = ("timeout", "header_too_large", "draining")  # after these, the connection closes

log = logging.getLogger("gemmserve")


class Middleware:
    """The ASGI application."""

    def __init__(self, router: APIRouter, guard: Guard, pipeline: Pipeline) -> None:
        self.router = router
        self.guard = guard
        self.pipeline = pipeline
        self._logs_access = pipeline.settings.access_log
        self._id_pattern = secrets.token_hex(4).encode() + b"-%x"
        self._serials = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.router(scope, receive, send)
            return
        exchange = scope[EXCHANGE] = Exchange(scope, receive, self.pipeline)
        call, code = exchange.call, None
        request_id.set(identifier := self._id_of(exchange))
        try:
            exchange.check_head()
            self.guard.admit(exchange)
            await self.router(scope, receive, send)
            reply = exchange.reply
        except (Exception, asyncio.CancelledError) as error:
            reply, code = _refuse(error, self.pipeline, scope["path"])
            call.label, call.kernel = call.label or "other", ""
            call.release()
        reply.raw_headers += (*exchange.reply_headers, (b"x-request-id", identifier), *_ran(call))
        self.pipeline.count(call, reply.status_code)
        try:
            await _send(exchange, reply, send, code in _LAST_WORDS)
        finally:
            call.release()
            if self._logs_access:
                _log_access(exchange, reply.status_code, code)
            if exchange.connection:
                exchange.connection.end_request()
            del scope[EXCHANGE], exchange.call  # or these cycles would keep the reply in memory

    def _id_of(self, exchange: Exchange) -> bytes:
        offered = exchange.fields.get(b"x-request-id")
        if offered and _USABLE_ID.fullmatch(offered):
            return offered
        return self._id_pattern % next(self._serials)


def _refuse(error: BaseException, pipeline: Pipeline, path: str) -> tuple[Reply, str]:
    explained = explain(error)
    return error_reply(explained, pipeline.retry_after(), path), explained.code


def _ran(call: Call) -> list[tuple[bytes, bytes]]:
    headers = [(b"gemmserve-model", call.model.encode())] if call.model else []
    if call.digest and (call.kernel or call.model):
        headers.append((b"gemmserve-digest", call.digest.encode()))
    if call.kernel:
        headers += [
            (b"gemmserve-device", call.device.encode()),
            (b"gemmserve-kernel", call.kernel.encode()),
            (b"server-timing", _TIMING % tuple([seconds * 1000 for seconds in call.seconds])),
        ]
    return headers


async def _send(exchange: Exchange, reply: Reply, send: Send, is_last: bool) -> None:
    """The answer goes at once. It is ended only when the rest of the request has been read."""
    # A client that asked before sending its body may now never send it.
    if is_last or (exchange.has_unread_body and b"expect" in exchange.fields):
        reply.raw_headers.append((b"connection", b"close"))
    status, headers = reply.status_code, reply.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if exchange.has_unread_body and exchange.has_arrived:
        await exchange.receive()  # or uvicorn would keep it until the connection's next request
    discards = exchange.has_unread_body and not (is_last or exchange.has_arrived)
    if reply.size <= _JOINED_AT_MOST and not discards:
        await send({"type": "http.response.body", "body": b"".join(reply.pieces)})
        return
    for piece in (memoryview(one) for one in reply.pieces):
        for start in range(0, len(piece), _CHUNK):
            chunk = piece[start : start + _CHUNK]
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    if discards:
        await exchange.discard_body()
    await send({"type": "http.response.body", "body": b""})


def _log_access(exchange: Exchange, status: int, code: str | None) -> None:
    """Without the query or any header, which could hold scales or keys."""
    scope, call = exchange.scope, exchange.call
    fields = {
        "method": scope["method"],
        "path": shorten(scope["path"], 200),
        "status": status,
        "code": code,
        "seconds": round(time.perf_counter() - call.arrived, 6),
        "client": (scope.get("client") or [None])[0],
        "device": call.device,
        "digest": call.digest or None,
    }
    log.info("request", extra=fields)
