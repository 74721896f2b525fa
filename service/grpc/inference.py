"""The methods of `GRPCInferenceService`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, too_large
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.grpc import tensors
from gemmserve.service.grpc.calls import ANY_KEY, OPEN, RUN, Calls, explain_failure
from gemmserve.service.grpc.compression import inflated
from gemmserve.service.grpc.messages import parse, serialize
from gemmserve.service.grpc.receiver import Receiver
from gemmserve.service.grpc.rpc import Rpc
from gemmserve.service.grpc.streams import Streams
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.inference_models import SERVER, configuration, metadata
from gemmserve.service.pipeline.inference_requests import InferenceRequests
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire import json
from gemmserve.service.wire.inference_protocol import Request

Fields = dict[str, Any]
Question = Callable[[Call, Any], Awaitable[Fields]]  # from a request to its response's fields

_STREAM = "ModelStreamInfer"
_CURE = "send less at once, or raise --max-grpc-size"
_LONGEST_QUESTION = 1 << 16  # bytes of a request that holds no tensors


class InferenceService:
    def __init__(self, pipeline: Pipeline, calls: Calls, closing: asyncio.Event) -> None:
        """Streams take no more requests once `closing` is set."""
        self._pipeline = pipeline
        self._calls = calls
        self._largest = pipeline.settings.grpc_limit
        self._streams = Streams(pipeline.settings, closing, self._answer_streamed)
        self._receiver = Receiver(pipeline.settings)
        self._requests = InferenceRequests(pipeline)
        self._models = self._requests.models

    def handlers(self) -> dict[str, Any]:
        pipeline = self._pipeline
        return {
            **self._statement("ServerLive", OPEN, lambda: {"live": True}),
            **self._statement("ServerReady", OPEN, lambda: {"ready": not pipeline.why_unready()}),
            **self._statement("ServerMetadata", ANY_KEY, lambda: SERVER),
            **self._question("ModelReady", self._ready),
            **self._question("ModelMetadata", self._metadata),
            **self._question("ModelConfig", self._configuration),
            **self._question("ModelStatistics", self._statistics),
            **self._question("RepositoryIndex", self._index),
            "ModelInfer": self._calls.unary("ModelInfer", Infer.name, RUN, self._infer_once),
            _STREAM: self._calls.stream(_STREAM, RUN, self._streams.serve),
        }

    def _statement(self, method: str, needs: str | None, fields: Callable[[], Fields]) -> Fields:
        """A method whose request is empty, and so is never read or waited for."""

        async def handler(rpc: Rpc) -> bytes:
            return serialize(f"{method}Response", **fields())

        return {method: self._calls.unary(method, None, needs, handler)}

    def _question(self, method: str, question: Question) -> Fields:
        async def handler(rpc: Rpc) -> bytes:
            data = await inflated(rpc.call, await self._receiver.receive(rpc), _LONGEST_QUESTION)
            fields = await question(rpc.call, parse(f"{method}Request", data))
            return serialize(f"{method}Response", **fields)

        return {method: self._calls.unary(method, "models", ANY_KEY, handler)}

    async def _ready(self, call: Call, asked: Any) -> Fields:
        """Clients take an error for a fault, and not for a no."""
        try:
            await self._models.find(call, asked.name, asked.version)
        except GemmserveError as error:
            if error.code not in ("not_found", "digest_mismatch"):
                raise
            return {"ready": False}
        return {"ready": True}

    async def _metadata(self, call: Call, asked: Any) -> Fields:
        return metadata(await self._models.find(call, asked.name, asked.version))

    async def _configuration(self, call: Call, asked: Any) -> Fields:
        return {"config": configuration(await self._models.find(call, asked.name, asked.version))}

    async def _statistics(self, call: Call, asked: Any) -> Fields:
        if asked.name:
            names = [(await self._models.find(call, asked.name, asked.version)).name]
        else:
            names = [model["name"] for model in await self._models.index(call)]
        return {"model_stats": [self._pipeline.statistics.describe(name) for name in names]}

    async def _index(self, call: Call, asked: Any) -> Fields:
        return {"models": await self._models.index(call)}

    async def _infer_once(self, rpc: Rpc) -> bytes:
        self._pipeline.admit()
        data = await inflated(rpc.call, await self._receiver.receive(rpc), self._largest, _CURE)
        return b"".join(await self._infer(rpc.call, tensors.cut(data), len(data)))

    async def _answer_streamed(self, rpc: Rpc, call: Call, sent: bytes) -> bytes:
        """An error is an answer too, and the stream goes on."""
        call.label, identifier = Infer.name, ""
        try:
            call.reserve(len(sent))
            parts = tensors.cut(data := await inflated(call, sent, self._largest, _CURE))
            identifier = parts.id
            self._calls.admit(rpc, RUN)  # its key may have been withdrawn
            self._pipeline.admit()
            pieces = await self._infer(call, parts, len(data))
        except (Exception, asyncio.CancelledError) as failure:
            self._calls.end(rpc, call, _STREAM, error := explain_failure(failure))
            if isinstance(failure, asyncio.CancelledError):
                raise
            return tensors.streamed_error(identifier, error)
        self._calls.end(rpc, call, _STREAM)
        return tensors.streamed(pieces)

    async def _infer(self, call: Call, parts: tensors.Parts, length: int) -> list[Bytes]:
        start, limit = time.perf_counter(), self._pipeline.settings.max_json_size
        if (size := length - sum(map(len, parts.raw))) > limit:  # which costs what JSON does
            raise too_large("the message without its raw contents", size, limit, "max_json_size")
        if size <= tensors.LONGEST_KNOWN:
            head = tensors.read_head(parts.head)
        else:
            call.reserve(size * json.GROWTH)
            head = await call.convert(lambda: tensors.read_head(parts.head), size)
        request = tensors.read_request(head, parts)
        call.seconds[0] += time.perf_counter() - start
        model = await self._models.find(call, head.model, head.version)
        pieces = await self._requests.run(call, head.model, model, request, tensors.answer, _cost)
        return [tensors.report(call.digest, call.device), *pieces]


def _cost(request: Request, plan: Plan) -> tuple[int, int]:
    """The results are copied into a message, and grpcio copies that."""
    return 0, 2 * plan.result_bytes
