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
_LONGEST_QUESTION = 1 << 16  # bytes of a request that holds no tensors


class InferenceService:
    def __init__(self, pipeline: Pipeline, calls: Calls, closing: asyncio.Event) -> None:
        """Streams take no more requests once `closing` is set."""
        self._pipeline = pipeline
        self._calls = calls
        self._largest = pipeline.settings.grpc_limit
        self._streams = Streams(pipeline, closing, self._answer_streamed)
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
        message, raw, size = await self._parse(rpc.call, await self._receiver.receive(rpc))
        return b"".join(await self._infer(rpc.call, message, raw, size))

    async def _parse(self, call: Call, sent: bytes) -> tuple[Any, list[Bytes], int]:
        """The message, its raw contents, and the size of all else, which costs what JSON does."""
        start, settings = time.perf_counter(), self._pipeline.settings
        data = await inflated(call, sent, self._largest, "send less, or raise --max-grpc-size")
        rest, raw = tensors.cut_raw_contents(data)
        if (size := sum(map(len, rest))) > (limit := settings.max_json_size):
            raise too_large("the message without its raw contents", size, limit, "max_json_size")
        call.reserve(size * json.GROWTH)
        message = await call.convert(lambda: tensors.parse_request(rest), size)
        call.seconds[0] += time.perf_counter() - start
        return message, raw, size

    async def _infer(self, call: Call, message: Any, raw: list[Bytes], size: int) -> list[Bytes]:
        name = message.model_name
        model = await self._models.find(call, name, message.model_version)
        start = time.perf_counter()
        request = await call.convert(lambda: tensors.read_request(message, raw), size)
        call.seconds[0] += time.perf_counter() - start
        return await self._requests.run(call, name, model, request, tensors.answer, _cost)

    async def _answer_streamed(self, rpc: Rpc, call: Call, data: bytes) -> bytes:
        """An error is an answer too, and the stream goes on."""
        call.label, known = Infer.name, {}
        try:
            self._calls.admit(rpc, RUN)  # its key may have been withdrawn
            call.reserve(len(data))
            message, raw, size = await self._parse(call, data)
            known = {"id": message.id, "model_name": message.model_name}
            self._pipeline.admit()
            pieces = await self._infer(call, message, raw, size)
        except (Exception, asyncio.CancelledError) as failure:
            self._calls.end(rpc, call, _STREAM, error := explain_failure(failure))
            if isinstance(failure, asyncio.CancelledError):
                raise
            pieces = [serialize("ModelInferResponse", **known)]
            return tensors.streamed(pieces, str(error), gemmserve_code=error.code)
        self._calls.end(rpc, call, _STREAM)
        return tensors.streamed(pieces, gemmserve_digest=call.digest)


def _cost(request: Request, plan: Plan) -> tuple[int, int]:
    """The results are copied into a message, and grpcio copies that."""
    return 0, 2 * plan.result_bytes
