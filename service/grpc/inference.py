"""The methods of `GRPCInferenceService`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, too_large
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.grpc import tensors
from gemmserve.service.grpc.calls import ANY_KEY, OPEN, RUN, Calls, Context
from gemmserve.service.grpc.messages import parse, serialize
from gemmserve.service.grpc.receiver import Receiver
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.inference_models import SERVER, configuration, metadata
from gemmserve.service.pipeline.inference_requests import InferenceRequests
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.wire import json
from gemmserve.service.wire.inference_protocol import Request

Fields = dict[str, Any]
Question = Callable[[Call, Any], Awaitable[Fields]]  # from a request to its response's fields

_STREAM = "ModelStreamInfer"
_AHEAD = 64  # requests of one stream that may be in progress
_LONGEST_QUESTION = 1 << 16  # bytes of a request that holds no tensors


class InferenceService:
    def __init__(self, pipeline: Pipeline, calls: Calls, closing: asyncio.Event) -> None:
        """Streams take no more requests once `closing` is set."""
        self._pipeline = pipeline
        self._calls = calls
        self._closing = closing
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
            _STREAM: grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def _statement(self, method: str, needs: str | None, fields: Callable[[], Fields]) -> Fields:
        """A method whose request is empty, and so is never read or waited for."""

        async def handler(call: Call, context: Context) -> bytes:
            return serialize(f"{method}Response", **fields())

        return {method: self._calls.unary(method, None, needs, handler)}

    def _question(self, method: str, question: Question) -> Fields:
        async def handler(call: Call, context: Context) -> bytes:
            if len(data := await self._receiver.receive(call, context)) > _LONGEST_QUESTION:
                raise GemmserveError("the message is too long for this method", "too_large")
            fields = await question(call, parse(f"{method}Request", data))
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

    async def _infer_once(self, call: Call, context: Context) -> bytes:
        self._pipeline.admit()
        message, raw, size = await self._parse(call, await self._receiver.receive(call, context))
        return b"".join(await self._infer(call, message, raw, size))

    async def _parse(self, call: Call, data: bytes) -> tuple[Any, list[Bytes], int]:
        """The message, its raw contents, and the size of all else, which costs what JSON does."""
        start, limit = time.perf_counter(), self._pipeline.settings.max_json_size
        rest, raw = tensors.cut_raw_contents(data)
        if (size := sum(map(len, rest))) > limit:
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

    async def _stream(self, _: object, context: Context) -> None:
        """Its requests run side by side, and so can share a batch. Answers keep their order."""
        calls, stall = self._calls, self._pipeline.settings.stall_timeout
        calls.identify(context)
        try:
            calls.admit(context, RUN)
        except GemmserveError as error:
            calls.end(calls.begin(context, None), context, _STREAM, error)
            await calls.abort(context, error)
        pending: asyncio.Queue[tuple[Call, asyncio.Task[bytes]] | None] = asyncio.Queue()
        room, begun = asyncio.Semaphore(_AHEAD), dict[Call, asyncio.Task[bytes]]()

        async def read() -> None:
            while await room.acquire() and isinstance(data := await context.read(), bytes):
                call = calls.begin(context, Infer.name)
                begun[call] = asyncio.create_task(self._answer_streamed(call, context, data))
                pending.put_nowait((call, begun[call]))
                del data

        reader, closing = asyncio.create_task(read()), asyncio.create_task(self._closing.wait())
        closing.add_done_callback(lambda _: reader.cancel())
        reader.add_done_callback(lambda _: pending.put_nowait(None))
        try:
            while item := await pending.get():
                call, answer = item[0], await item[1]
                async with asyncio.timeout(stall):
                    await context.write(answer)
                del begun[call], item, answer
                call.release()
                room.release()
        except TimeoutError:
            message = f"an answer was not read for {stall:g} s; read them as they come"
            await calls.abort(context, GemmserveError(message, "timeout"))
        finally:
            closing.cancel()
            for call, task in begun.items():
                task.cancel()
                call.release()
        if reader.cancelled():
            message = "the server is shutting down; open another stream"
            await calls.abort(context, GemmserveError(message, "draining"))

    async def _answer_streamed(self, call: Call, context: Context, data: bytes) -> bytes:
        """An error is an answer too, and the stream goes on."""
        known = {}
        try:
            self._calls.admit(context, RUN)  # its key may have been withdrawn
            call.reserve(len(data))
            message, raw, size = await self._parse(call, data)
            known = {"id": message.id, "model_name": message.model_name}
            self._pipeline.admit()
            pieces = await self._infer(call, message, raw, size)
        except (Exception, asyncio.CancelledError) as failure:
            error = self._calls.end(call, context, _STREAM, failure)
            if isinstance(failure, asyncio.CancelledError):
                raise
            pieces = [serialize("ModelInferResponse", **known)]
            return tensors.streamed(pieces, str(error), gemmserve_code=error.code)
        self._calls.end(call, context, _STREAM)
        return tensors.streamed(pieces, gemmserve_digest=call.digest)


def _cost(request: Request, plan: Plan) -> tuple[int, int]:
    """The results are copied into a message, and grpcio copies that."""
    return 0, 2 * plan.result_bytes
