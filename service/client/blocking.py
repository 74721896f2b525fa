"""`Client`: the methods of `Engine`, over HTTP."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from gemmserve.engine.api.keywords import TensorLike
from gemmserve.engine.api.methods import OperatorMethods
from gemmserve.engine.api.models import ModelInfo
from gemmserve.engine.api.weights import WeightsInfo
from gemmserve.engine.importers.sources import ModelSource
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.service.client import calls
from gemmserve.service.client.http import DEFAULT_URL, Server
from gemmserve.service.client.transport import Transport


class Client(OperatorMethods):
    """Talks to a gemmserve server. Any number of threads may share one.

    `api_key` defaults to the variable GEMMSERVE_API_KEY. A request is tried up to `retries` more
    times, with back-off, while the server is overloaded, restarting or out of reach. `timeout` is
    in seconds, for each try; the server is told it, and drops the work when it has passed.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 5,
    ) -> None:
        self._transport = Transport(Server(url, api_key, timeout, retries))
        self.weights = RemoteWeights(self._transport)
        self.models = RemoteModels(self._transport)

    def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers."""
        return self._transport.send(calls.devices())

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._transport.send(calls.run(operator, fields))

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return self._transport.send(calls.validate(operator, fields))


class RemoteWeights:
    """The server's stored weights, with the methods of `Engine.weights`."""

    def __init__(self, transport: Transport) -> None:
        self._send = transport.send

    def put(
        self,
        name: str,
        weights: TensorLike,
        *,
        quantize: str | None = None,
        axis: int | None = None,
    ) -> str:
        """Stores a tensor, or a dict of them as a group, and returns the digest."""
        return self._send(calls.put_weights(name, weights, quantize, axis))

    def get(self, name: str) -> Tensor | dict[str, Tensor]:
        """A tensor, a whole group, or the member `group/key`."""
        return self._send(calls.get_weights(name))

    def describe(self, name: str) -> WeightsInfo:
        return self._send(calls.describe_weights(name))

    def list(self) -> list[str]:
        return self._send(calls.list_names("weights"))

    def delete(self, name: str) -> None:
        self._send(calls.delete("weights", name))


class RemoteModels:
    """The server's stored models, with the methods of `Engine.models`."""

    def __init__(self, transport: Transport) -> None:
        self._send = transport.send

    def put(self, name: str, model: ModelSource) -> str:
        """Stores an ONNX file, given its path or its bytes, and returns the digest."""
        return self._send(calls.put_model(name, model))

    def get(self, name: str) -> bytes:
        """The ONNX file."""
        return self._send(calls.get_model(name))

    def describe(self, name: str) -> ModelInfo:
        """Its inputs and outputs, and the kernel of each step."""
        return self._send(calls.describe_model(name))

    def list(self) -> list[str]:
        return self._send(calls.list_names("models"))

    def delete(self, name: str) -> None:
        self._send(calls.delete("models", name))
