"""gRPC's standard health service, which Kubernetes and load balancers ask. It needs no key."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.calls import OPEN, Calls
from gemmserve.service.grpc.compression import inflated
from gemmserve.service.grpc.messages import INFERENCE, parse, serialize
from gemmserve.service.grpc.receiver import required
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.pipeline.call import overloaded
from gemmserve.service.pipeline.pipeline import Pipeline

_LIVENESS = "liveness"  # the name that Kubernetes suggests for a probe that ignores readiness
_READINESS = ("", "readiness", INFERENCE)
_UNKNOWN = "SERVICE_UNKNOWN"
_LONGEST = 1024  # bytes of a request
_LONGEST_WAIT, _LONGEST_READ = 0.02, 1.0  # seconds
_WATCHERS_SHARE = 1 / 16  # of the budget
_PERIOD = 0.25  # seconds between looks, for a client that watches


class HealthService:
    def __init__(self, pipeline: Pipeline, calls: Calls, closing: asyncio.Event) -> None:
        self._pipeline = pipeline
        self._calls = calls
        self._closing = closing
        self._reading = asyncio.Lock()
        self._room = max(int(pipeline.budget.limit * _WATCHERS_SHARE / calls.rpc_size), 1)

    def handlers(self) -> dict[str, Any]:
        return {
            "Check": self._calls.unary("Check", None, OPEN, self._check),
            "Watch": self._calls.stream("Watch", OPEN, self._watch),
        }

    async def _check(self, rpc: Rpc) -> bytes:
        if (status := self._status(await self._service(rpc))) == _UNKNOWN:
            message = f"there is no such service; name none, {_LIVENESS} or {INFERENCE}"
            raise GemmserveError(message, "not_found", "service")
        return _response(status)

    async def _watch(self, rpc: Rpc) -> None:
        if not self._room:
            raise overloaded()
        self._room -= 1
        try:
            with rpc.call.staying():
                await self._tell_changes(rpc, await self._service(rpc))
        finally:
            self._room += 1

    async def _tell_changes(self, rpc: Rpc, service: str) -> None:
        told = None
        while True:
            if (status := self._status(service)) != told:
                await rpc.write(_response(told := status))
            if self._closing.is_set():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _PERIOD)

    async def _service(self, rpc: Rpc) -> str:
        """That which the message names.

        Anyone may send us the largest, so we read one at a time. While the server is ready, all
        services have one answer, so a probe whose turn does not come at once is not read.
        """
        try:
            async with asyncio.timeout(None if self._pipeline.why_unready() else _LONGEST_WAIT):
                await self._reading.acquire()
        except TimeoutError:
            return ""
        try:
            data = required(await rpc.read(_LONGEST_READ))
        finally:
            self._reading.release()
        message = await inflated(rpc.call, data, _LONGEST)
        return str(parse("grpc.health.v1.HealthCheckRequest", message).service)

    def _status(self, service: str) -> str:
        if service in _READINESS:
            return "NOT_SERVING" if self._pipeline.why_unready() else "SERVING"
        return "SERVING" if service == _LIVENESS else _UNKNOWN


def _response(status: str) -> bytes:
    return serialize("grpc.health.v1.HealthCheckResponse", status=status)
