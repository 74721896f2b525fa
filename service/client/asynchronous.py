"""`AsyncClient`: the methods of `Client` as coroutines. A test keeps their signatures equal."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack, overload

from gemmserve.engine.api.keywords import (
    ConcatFields,
    ConvFields,
    GemmFields,
    InferFields,
    QlstmFields,
    ReduceFields,
    StageFields,
    TensorLike,
)
from gemmserve.engine.api.methods import one_or_all
from gemmserve.engine.api.models import ModelInfo
from gemmserve.engine.api.weights import WeightsInfo
from gemmserve.engine.importers.sources import ModelSource
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.service.client import calls
from gemmserve.service.client.async_transport import AsyncTransport
from gemmserve.service.client.http import DEFAULT_URL, Server


class AsyncClient:
    """`Client` for asyncio. The tasks of one event loop may share one.

    Cancelling a call makes the server drop its work.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 5,
    ) -> None:
        self._transport = AsyncTransport(Server(url, api_key, timeout, retries))
        self.weights = AsyncWeights(self._transport)
        self.models = AsyncModels(self._transport)

    async def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
        return one_or_all(await self._transport.send(calls.validate(operator, fields)))

    @overload
    async def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: None = None, **fields: Unpack[GemmFields]
    ) -> Tensor: ...
    @overload
    async def gemm(
        self, a: TensorLike, b: TensorLike, *, top_k: int, **fields: Unpack[GemmFields]
    ) -> dict[str, Tensor]: ...
    async def gemm(
        self,
        a: TensorLike,
        b: TensorLike,
        *,
        top_k: int | None = None,
        **fields: Unpack[GemmFields],
    ) -> Any:
        """`a` […, M, K] times `b` […, K, N]. With `top_k`, a dict of `output` and `indices`."""
        return one_or_all(await self._run("gemm", a=a, b=b, top_k=top_k, **fields))

    async def conv(
        self, input: TensorLike, weights: TensorLike, **fields: Unpack[ConvFields]
    ) -> Tensor:
        """Two-dimensional convolution; by default NCHW with OIHW weights."""
        return (await self._run("conv", input=input, weights=weights, **fields))["output"]

    async def concat(self, inputs: Sequence[TensorLike], **fields: Unpack[ConcatFields]) -> Tensor:
        """Joins tensors, requantizing them to `output` or to the first."""
        return (await self._run("concat", inputs=inputs, **fields))["output"]

    async def qlstm(self, input: TensorLike, **fields: Unpack[QlstmFields]) -> dict[str, Tensor]:
        """An integer LSTM: a dict of `output`, `output_state_out` and `cell_state_out`."""
        return await self._run("qlstm", input=input, **fields)

    async def reduce(self, input: TensorLike, axis: int, **fields: Unpack[ReduceFields]) -> Tensor:
        """Int32 sums of raw 8-bit values."""
        return (await self._run("reduce", input=input, axis=axis, **fields))["output"]

    async def requantize(self, input: TensorLike, **fields: Unpack[StageFields]) -> Tensor:
        """Quantizes, dequantizes or rescales, with a bias and an activation on the way."""
        return (await self._run("requantize", input=input, **fields))["output"]

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, TensorLike],
        *,
        outputs: Sequence[str] | None = None,
        **fields: Unpack[InferFields],
    ) -> dict[str, Tensor]:
        """Runs a stored model. `outputs` may name any of its tensors, intermediate ones too."""
        return await self._run("infer", model=model, inputs=inputs, outputs=outputs, **fields)

    async def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers."""
        return await self._transport.send(calls.devices())

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, operator: str, /, **fields: Any) -> dict[str, Tensor]:
        return await self._transport.send(calls.run(operator, fields))


class AsyncWeights:
    def __init__(self, transport: AsyncTransport) -> None:
        self._send = transport.send

    async def put(
        self,
        name: str,
        weights: TensorLike,
        *,
        quantize: str | None = None,
        axis: int | None = None,
    ) -> str:
        """Stores a tensor, or a dict of them as a group, and returns the digest."""
        call = await asyncio.to_thread(calls.put_weights, name, weights, quantize, axis)
        return await self._send(call)

    async def get(self, name: str) -> Tensor | dict[str, Tensor]:
        """A tensor, a whole group, or the member `group/key`."""
        return await self._send(calls.get_weights(name))

    async def describe(self, name: str) -> WeightsInfo:
        return await self._send(calls.describe_weights(name))

    async def list(self) -> list[str]:
        return await self._send(calls.list_names("weights"))

    async def delete(self, name: str) -> None:
        await self._send(calls.delete("weights", name))


class AsyncModels:
    def __init__(self, transport: AsyncTransport) -> None:
        self._send = transport.send

    async def put(self, name: str, model: ModelSource) -> str:
        """Stores an ONNX file, given its path or its bytes, and returns the digest."""
        return await self._send(await asyncio.to_thread(calls.put_model, name, model))

    async def get(self, name: str) -> bytes:
        """The ONNX file."""
        return await self._send(calls.get_model(name))

    async def describe(self, name: str) -> ModelInfo:
        """Its inputs and outputs, and the kernel of each step."""
        return await self._send(calls.describe_model(name))

    async def list(self) -> list[str]:
        return await self._send(calls.list_names("models"))

    async def delete(self, name: str) -> None:
        await self._send(calls.delete("models", name))
