"""`Client`: the methods of `Engine`, over HTTP."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote, urlencode

import numpy as np
import orjson

from gemmserve.engine.functions.operator import tensor_fields
from gemmserve.engine.graph.files import ModelSource, model_bytes
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.graph.infer import Infer
from gemmserve.engine.methods import OperatorMethods, find_operator
from gemmserve.engine.models import ModelInfo, StepInfo
from gemmserve.engine.operands import lower_keys
from gemmserve.engine.safetensors import Bytes
from gemmserve.engine.store.catalog import check_name, check_reference
from gemmserve.engine.tensor import Tensor, TensorInfo
from gemmserve.engine.weights import WeightsInfo, read_weights
from gemmserve.service.transport import Transport
from gemmserve.service.wire import media, safetensors

DEFAULT_URL = "http://127.0.0.1:8000"
_BINARY = {"Content-Type": media.SAFETENSORS}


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
        key = api_key or os.environ.get("GEMMSERVE_API_KEY")
        self._transport = Transport(url, key, timeout, retries)
        self.weights = RemoteWeights(self._transport)
        self.models = RemoteModels(self._transport)

    def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers."""
        devices: dict[str, Any] = orjson.loads(self._transport.request("GET", "/devices"))
        return devices

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        path, body, group = _request(operator, fields, with_data=True)
        answer = self._transport.request("POST", path, body, _BINARY)
        return safetensors.decode_results(answer, group)

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        path, body, group = _request(operator, fields, with_data=False)
        answer = orjson.loads(self._transport.request("POST", f"{path}/validate", body, _BINARY))
        results = answer[group] if group else answer
        return {name: TensorInfo(**described) for name, described in results.items()}


def _request(
    operator: str, fields: Mapping[str, Any], with_data: bool
) -> tuple[str, list[Bytes], str | None]:
    """The path, the body, and the field that the results will stand under."""
    definition, fields = find_operator(operator), lower_keys(fields)
    path, group = f"/{definition.name}", None
    if definition is Infer:
        path, group = f"{_model_path(fields.pop('model', ''), 'model')}/infer", "outputs"
    return path, safetensors.encode_request(fields, tensor_fields(definition), with_data), group


class RemoteWeights:
    """The server's stored weights, with the methods of `Engine.weights`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def put(
        self, name: str, weights: Any, *, quantize: str | None = None, axis: int | None = None
    ) -> str:
        """Stores a tensor, or a dict of them as a group, and returns the digest."""
        given = {"quantize": quantize, "axis": axis}
        query = urlencode({key: value for key, value in given.items() if value is not None})
        body = safetensors.encode_weights(read_weights(weights))
        answer = self._transport.request(
            "PUT", f"/weights/{check_name(name)}?{query}", body, _BINARY
        )
        digest: str = orjson.loads(answer)["digest"]
        return digest

    def get(self, name: str) -> Tensor | dict[str, Tensor]:
        """A tensor, a whole group, or the member `group/key`."""
        accept = {"Accept": media.SAFETENSORS}
        return safetensors.decode_weights(self._transport.request("GET", _path(name), (), accept))

    def describe(self, name: str) -> WeightsInfo:
        fields = orjson.loads(self._transport.request("GET", _path(name)))
        name, digest = fields.pop("name"), fields.pop("digest")
        if "members" not in fields:
            return WeightsInfo(name, digest, TensorInfo(**fields))
        members = {key: TensorInfo(**member) for key, member in fields["members"].items()}
        return WeightsInfo(name, digest, members)

    def list(self) -> list[str]:
        listed = orjson.loads(self._transport.request("GET", "/weights"))["weights"]
        return [entry["name"] for entry in listed]

    def delete(self, name: str) -> None:
        self._transport.request("DELETE", f"/weights/{check_name(name)}")


class RemoteModels:
    """The server's stored models, with the methods of `Engine.models`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def put(self, name: str, model: ModelSource) -> str:
        """Stores an ONNX file, given its path or its bytes, and returns the digest."""
        path = f"/models/{check_name(name)}"
        answer = self._transport.request("PUT", path, [model_bytes(model)])
        digest: str = orjson.loads(answer)["digest"]
        return digest

    def get(self, name: str) -> bytes:
        """The ONNX file."""
        accept = {"Accept": media.BINARY}
        return bytes(self._transport.request("GET", _model_path(name), (), accept))

    def describe(self, name: str) -> ModelInfo:
        """Its inputs and outputs, and the kernel of each step."""
        fields = orjson.loads(self._transport.request("GET", _model_path(name)))
        for side in ("inputs", "outputs"):
            fields[side] = {
                key: TensorSpec(np.dtype(spec["dtype"]), tuple(spec["shape"]))
                for key, spec in fields[side].items()
            }
        steps = (StepInfo(**step | {"shape": tuple(step["shape"])}) for step in fields["steps"])
        return ModelInfo(**fields | {"steps": tuple(steps)})

    def list(self) -> list[str]:
        listed = orjson.loads(self._transport.request("GET", "/models"))["models"]
        return [entry["name"] for entry in listed]

    def delete(self, name: str) -> None:
        self._transport.request("DELETE", f"/models/{check_name(name)}")


def _model_path(reference: str, field: str = "name") -> str:
    return f"/models/{quote(check_reference(reference, field), safe='')}"


def _path(reference: str) -> str:
    check_name(reference.partition("@")[0].partition("/")[0])
    return f"/weights/{quote(reference, safe='')}"
