"""gRPC's standard health service, which Kubernetes and load balancers ask. It needs no key."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.calls import OPEN, Calls, Context
from gemmserve.service.grpc.messages import INFERENCE, parse, serialize
from gemmserve.service.grpc.receiver import Receiver
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline

_LIVENESS = "liveness"  # the name that Kubernetes suggests for a probe that ignores readiness
_READINESS = ("", "readiness", INFERENCE)
_UNKNOWN = "SERVICE_UNKNOWN"
_LONGEST = 1024  # bytes of a request
_PERIOD = 0.25  # seconds between looks, for a client that watches


class HealthService:
    def __init__(self, pipeline: Pipeline, calls: Calls, closing: asyncio.Event) -> None:
        self._pipeline = pipeline
        self._calls = calls
        self._closing = closing
        self._receiver = Receiver(pipeline.settings)  # its own, so that no probe waits for tensors

    def handlers(self) -> dict[str, Any]:
        return {
            "Check": self._calls.unary("Check", None, OPEN, self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }

    async def _check(self, call: Call, context: Context) -> bytes:
        if (status := self._status(await self._service(call, context))) == _UNKNOWN:
            message = f"there is no such service; name none, {_LIVENESS} or {INFERENCE}"
            raise GemmserveError(message, "not_found", "service")
        return _response(status)

    async def _watch(self, _: object, context: Context) -> None:
        call = self._calls.begin(context, None)
        try:
            self._calls.admit(context, OPEN)
            service, told = await self._service(call, context), None
        except GemmserveError as error:
            await self._calls.abort(context, error)
        finally:
            call.release()
        while True:
            if (status := self._status(service)) != told:
                await context.write(_response(told := status))
            if self._closing.is_set():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _PERIOD)

    async def _service(self, call: Call, context: Context) -> str:
        if len(data := await self._receiver.receive(call, context)) > _LONGEST:
            raise GemmserveError("the message is too long for this method", "too_large")
        return str(parse("grpc.health.v1.HealthCheckRequest", data).service)

    def _status(self, service: str) -> str:
        if service in _READINESS:
            return "NOT_SERVING" if self._pipeline.why_unready() else "SERVING"
        return "SERVING" if service == _LIVENESS else _UNKNOWN


def _response(status: str) -> bytes:
    return serialize("grpc.health.v1.HealthCheckResponse", status=status)
