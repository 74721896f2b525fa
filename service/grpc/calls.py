"""What every RPC passes through: the guard, its claim on memory, errors, the count and the log.

grpcio reads the message of a unary method before it calls us. So every method is registered as if
its client streamed, which is the same on the wire, and a request is refused before it is read.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gemmserve.engine.errors import GemmserveError, too_late
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.http.errors import INVALID, STATUS, explain
from gemmserve.service.http.guard import Guard
from gemmserve.service.logs import RequestIds
from gemmserve.service.pipeline.call import Call, overloaded
from gemmserve.service.pipeline.pipeline import Pipeline

OPEN, ANY_KEY, RUN = None, "", "run"  # what a method needs
WINDOW = 1 << 16  # bytes that a client may send on an RPC beyond those that we read

_MOST_PROBES = 256  # at once. They claim no memory, and so are answered when there is none
_FAMILIES = {"0.0.0.0": "ipv4:", "::": "ipv6:"}  # gRPC listens on both for either


class Calls:
    def __init__(self, pipeline: Pipeline, guard: Guard, address: str) -> None:
        self.rpcs: dict[asyncio.Task[object], Rpc] = {}  # by the tasks that serve them
        self.rpc_size = WINDOW + pipeline.settings.max_header_size  # that gRPC may hold of each
        self._pipeline = pipeline
        self._guard = guard
        self._logs_access = pipeline.settings.access_log
        self._ids = RequestIds()
        self._family = _FAMILIES.get(address)
        self._probes: set[Rpc] = set()

    def unary(
        self,
        method: str,
        label: str | None,
        needs: str | None,
        handler: Callable[[Rpc], Awaitable[bytes]],
    ) -> Any:
        """The metrics count its requests under `label`."""

        async def serve(_: object, context: Any) -> bytes:
            call = (rpc := self._begin(context)).call
            call.label = label
            try:
                self.admit(rpc, needs)
                if needs is not OPEN:
                    call.reserve(self.rpc_size)
                elif len(self._probes) < _MOST_PROBES:
                    self._probes.add(rpc)
                else:
                    raise overloaded()
                answer = await handler(rpc)
            except (Exception, asyncio.CancelledError) as failure:
                await self._fail(rpc, method, failure)
                raise
            self.end(rpc, call, method)
            if rpc.has_own_id or self._logs_access:  # a trailer costs as much as a small product
                context.set_trailing_metadata([("x-request-id", rpc.identifier)])
            rpc.begin_writing()
            # Sending evicts our code from the caches, so a batch's answers are all made first.
            await asyncio.sleep(0)
            return answer

        return grpc.stream_unary_rpc_method_handler(serve)

    def stream(
        self, method: str, needs: str | None, handler: Callable[[Rpc], Awaitable[None]]
    ) -> Any:
        """The stream itself is counted only if we end it with an error."""

        async def serve(_: object, context: Any) -> None:
            rpc = self._begin(context)
            try:
                self.admit(rpc, needs)
                rpc.call.reserve(self.rpc_size)
                await handler(rpc)
            except grpc.aio.InternalError:  # of a write, when the client has gone
                return
            except Exception as failure:
                await self._fail(rpc, method, failure)
                raise
            rpc.begin_writing()

        return grpc.stream_stream_rpc_method_handler(serve)

    def admit(self, rpc: Rpc, needs: str | None) -> None:
        if self._family and not rpc.context.peer().startswith(self._family):
            raise GemmserveError("--host names the other version of IP; use that", "forbidden")
        if needs is not OPEN and self._guard.has_keys:
            rights = self._guard.rights_of(rpc.authorization.encode())
            if needs and needs not in rights:
                raise GemmserveError(f"this needs a key with the right {needs}", "forbidden")

    def end(self, rpc: Rpc, call: Call, method: str, error: GemmserveError | None = None) -> None:
        """Counts and logs it, with the status that HTTP would give."""
        status = 200
        if error:
            status = STATUS.get(error.code, INVALID)
            call.label, call.kernel = call.label or "other", ""
            call.release()
        self._pipeline.count(call, status)
        if self._logs_access:
            call.log("gRPC", method, rpc.client()[0], status, error and error.code)

    def _begin(self, context: Any) -> Rpc:
        task = asyncio.current_task()
        assert task
        task.add_done_callback(self._forget)  # it ends when the answer has been sent
        rpc = self.rpcs[task] = Rpc(context, self._pipeline, self._ids)
        return rpc

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._probes.discard(rpc := self.rpcs.pop(task))
        rpc.call.release()

    async def _fail(self, rpc: Rpc, method: str, failure: BaseException) -> None:
        """Aborts the RPC, and so raises, unless it has ended already."""
        error = rpc.error or explain_failure(failure)
        self.end(rpc, rpc.call, method, error)
        if not (rpc.error or isinstance(failure, asyncio.CancelledError)):
            await rpc.abort(error)


def explain_failure(failure: BaseException) -> GemmserveError:
    """grpcio cancels a task whose client has gone, or whose deadline has passed."""
    return too_late() if isinstance(failure, asyncio.CancelledError) else explain(failure)
