"""What every gRPC request passes through: its id, the guard, errors, the count and the log.

grpcio reads the message of a unary method before it calls us. So every method is registered as if
its client streamed, which is the same on the wire, and a request is refused before it is read.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc import StatusCode

from gemmserve.engine.errors import GemmserveError, shorten, too_late
from gemmserve.service.http.errors import INVALID, STATUS, explain
from gemmserve.service.http.guard import Guard
from gemmserve.service.logs import RequestIds
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline

Context = Any  # a grpc.aio.ServicerContext
Handler = Callable[[Call, Context], Awaitable[bytes]]

OPEN, ANY_KEY, RUN = None, "", "run"  # what a method needs

_CODES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_LONGEST_DETAILS = 600  # characters, which fit a client's 8 KiB of metadata even when escaped
_FAMILIES = {"0.0.0.0": "ipv4:", "::": "ipv6:"}  # gRPC listens on both for either


class Calls:
    def __init__(self, pipeline: Pipeline, guard: Guard, address: str) -> None:
        self._pipeline = pipeline
        self._guard = guard
        self._ids = RequestIds()
        self._family = _FAMILIES.get(address)

    def unary(self, method: str, label: str | None, needs: str | None, handler: Handler) -> Any:
        """The metrics count its requests under `label`."""

        async def serve(_: object, context: Context) -> bytes:
            call, identifier = self.begin(context, label), self.identify(context)
            task = asyncio.current_task()
            assert task
            task.add_done_callback(lambda _: call.release())  # it ends when the answer is sent
            trailers = [("x-request-id", identifier.decode())]
            try:
                self.admit(context, needs)
                answer = await handler(call, context)
            except (Exception, asyncio.CancelledError) as failure:
                error = self.end(call, context, method, failure)
                if isinstance(failure, asyncio.CancelledError):
                    raise
            else:
                self.end(call, context, method)
                ran = call.report(in_detail=False)  # each trailer costs as much as a small product
                trailers += [(name.decode(), value.decode()) for name, value in ran]
                context.set_trailing_metadata(trailers)
                return answer
            await self.abort(context, error, *trailers)
            raise AssertionError("abort raises")

        return grpc.stream_unary_rpc_method_handler(serve)

    def identify(self, context: Context) -> bytes:
        return self._ids.begin(_metadata(context, "x-request-id"))

    def begin(self, context: Context, label: str | None) -> Call:
        call = self._pipeline.begin()  # grpcio cancels its task if the client goes
        call.label = label
        seconds = context.time_remaining()
        call.deadline = math.inf if seconds is None else call.arrived + seconds
        return call

    def admit(self, context: Context, needs: str | None) -> None:
        if self._family and not context.peer().startswith(self._family):
            raise GemmserveError("--host names the other version of IP; use that", "forbidden")
        if needs is not OPEN and self._guard.has_keys:
            rights = self._guard.rights_of(_metadata(context, "authorization"))
            if needs and needs not in rights:
                raise GemmserveError(f"this needs a key with the right {needs}", "forbidden")

    def end(
        self, call: Call, context: Context, method: str, failure: BaseException | None = None
    ) -> Any:
        """Counts and logs it, with the status that HTTP would give. Returns its error, if any."""
        error, status = None, 200
        if failure is not None:
            has_left = isinstance(failure, asyncio.CancelledError)
            error = too_late() if has_left else explain(failure)
            status = STATUS.get(error.code, INVALID)
            call.label, call.kernel = call.label or "other", ""
            call.release()
        self._pipeline.count(call, status)
        if self._pipeline.settings.access_log:
            client = context.peer().partition(":")[2].rpartition(":")[0]
            client = client.removeprefix("%5B").removesuffix("%5D")
            call.log("gRPC", method, client, status, error and error.code)
        return error

    async def abort(self, context: Context, error: GemmserveError, *more: tuple[str, str]) -> None:
        """Ends the RPC, and raises."""
        code = _CODES.get(STATUS.get(error.code, INVALID), StatusCode.INVALID_ARGUMENT)
        trailers = [*more, ("gemmserve-code", error.code)]
        if code == StatusCode.UNAVAILABLE:
            seconds = self._pipeline.retry_after(error)
            trailers.append(("grpc-retry-pushback-ms", str(seconds * 1000)))
        await context.abort(code, shorten(str(error), _LONGEST_DETAILS), tuple(trailers))


def _metadata(context: Context, name: str) -> bytes:
    return ", ".join(
        [value for key, value in context.invocation_metadata() if key == name]
    ).encode()
