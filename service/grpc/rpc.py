"""One RPC, as a method sees it: its messages, its call in the pipeline, and how it ends."""

from __future__ import annotations

import math
import time
from typing import Any, NoReturn

from grpc import StatusCode

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.service.http.errors import INVALID, STATUS
from gemmserve.service.logs import RequestIds
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.memory import trim_heap
from gemmserve.service.pipeline.pipeline import Pipeline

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
_LARGE = 256  # a message is, if fewer than this many fill the budget
_LONGEST_DETAILS = 600  # characters, which fit a client's 8 KiB of metadata even when escaped


class Rpc:
    """It must not be used once the task that serves it is done, since grpcio then frees it."""

    def __init__(self, context: Any, pipeline: Pipeline, ids: RequestIds) -> None:
        self.context = context  # a grpc.aio.ServicerContext
        self._pipeline = pipeline
        metadata = dict(context.invocation_metadata())
        self.authorization: str = metadata.get("authorization", "")
        self.has_own_id = "x-request-id" in metadata
        self.identifier = ids.begin(metadata.get("x-request-id", "").encode()).decode()
        seconds = context.time_remaining()
        self._deadline = math.inf if seconds is None else time.perf_counter() + seconds
        self.call = self.begin()
        self.error: GemmserveError | None = None  # that it was aborted with
        # When its client must have sent the message that we read, and read the one that we send.
        self.read_by = self.written_by = math.inf

    def begin(self) -> Call:
        """A stream has one more call for each of its requests."""
        call = self._pipeline.begin()  # grpcio cancels its task if the client goes
        call.deadline = self._deadline
        return call

    async def read(self, seconds: float = math.inf) -> bytes | None:
        """None if no more messages come.

        Never cancel this: grpcio would keep the message for ever. `abort` ends it.
        """
        self.read_by = time.monotonic() + seconds
        try:
            data = await self.context.read()
        finally:
            self.read_by = math.inf
        if not isinstance(data, bytes):
            return None
        budget = self._pipeline.budget
        if len(data) > budget.limit // _LARGE and budget.reserved > budget.limit // 2:
            trim_heap()  # or the pieces that it came in would stay resident, beyond the budget
        return data

    async def write(self, data: bytes) -> None:
        self.begin_writing()
        await self.context.write(data)
        self.written_by = math.inf

    def begin_writing(self) -> None:
        self.written_by = time.monotonic() + self._pipeline.settings.stall_timeout

    async def abort(self, error: GemmserveError) -> NoReturn:
        """Raises grpcio's AbortError, as does a `read` that is in progress."""
        self.error = error
        code = _CODES.get(STATUS.get(error.code, INVALID), StatusCode.INVALID_ARGUMENT)
        trailers = [("x-request-id", self.identifier), ("gemmserve-code", error.code)]
        if code == StatusCode.UNAVAILABLE:
            seconds = self._pipeline.retry_after(error)
            trailers.append(("grpc-retry-pushback-ms", str(seconds * 1000)))
        self.begin_writing()
        await self.context.abort(code, shorten(str(error), _LONGEST_DETAILS), tuple(trailers))
        raise AssertionError("abort raises")

    def client(self) -> tuple[str, int]:
        host, _, port = self.context.peer().partition(":")[2].rpartition(":")
        return host.removeprefix("%5B").removesuffix("%5D"), int(port or 0)
