"""What every HTTP request passes through: its id, the guard, errors, the count and the log."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter
from starlette.types import Receive, Scope, Send

from gemmserve.service.http import compression
from gemmserve.service.http.errors import error_reply, explain
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.guard import Guard
from gemmserve.service.http.router import EXCHANGE
from gemmserve.service.logs import RequestIds
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire.reply import Reply

_JOINED_AT_MOST = 1 << 16  # bytes of an answer that cost less to copy than to send in pieces
_CHUNK = 1 << 20  # what one slow reader can make the server buffer


class Middleware:
    """The ASGI application."""

    def __init__(self, router: APIRouter, guard: Guard, pipeline: Pipeline) -> None:
        self.router = router
        self.guard = guard
        self.pipeline = pipeline
        self._logs_access = pipeline.settings.access_log
        self._ids = RequestIds()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.router(scope, receive, send)
            return
        exchange = scope[EXCHANGE] = Exchange(scope, receive, self.pipeline)
        call, code = exchange.call, None
        identifier = self._ids.begin(exchange.fields.get(b"x-request-id"))
        try:
            exchange.check_head()
            self.guard.admit(exchange)
            await self.router(scope, receive, send)
            reply = exchange.reply
            if coding := compression.asked_coding(scope["path"], exchange.fields):
                reply = await compression.compressed(reply, coding, call)
        except (Exception, asyncio.CancelledError) as error:
            reply, code = _refuse(error, self.pipeline, scope["path"])
            exchange.is_last |= code == "draining"
            call.label, call.kernel = call.label or "other", ""
            call.release()
        reply.raw_headers += (
            *exchange.reply_headers,
            (b"x-request-id", identifier),
            *call.report(),
        )
        self.pipeline.count(call, reply.status_code)
        try:
            await _send(exchange, reply, send)
        finally:
            if self._logs_access:
                client = (scope.get("client") or [None])[0]
                call.log(scope["method"], scope["path"], client, reply.status_code, code)
            scope.pop(EXCHANGE).end()


def _refuse(error: BaseException, pipeline: Pipeline, path: str) -> tuple[Reply, str]:
    explained = explain(error)
    return error_reply(explained, pipeline.retry_after(explained), path), explained.code


async def _send(exchange: Exchange, reply: Reply, send: Send) -> None:
    # A client that asked before sending its body may now never send it.
    if exchange.is_last or (exchange.has_unread_body and b"expect" in exchange.fields):
        reply.raw_headers.append((b"connection", b"close"))
    status, headers = reply.status_code, reply.raw_headers
    is_small = reply.size <= _JOINED_AT_MOST
    if exchange.connection:
        exchange.connection.outlet.holds_next = is_small and exchange.method != "HEAD"
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if is_small:
        await send({"type": "http.response.body", "body": b"".join(reply.pieces)})
        return
    for piece in (memoryview(one) for one in reply.pieces):
        for start in range(0, len(piece), _CHUNK):
            chunk = piece[start : start + _CHUNK]
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
