"""`Client`: the methods of `Engine`, over HTTP."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote, urlencode

import orjson

from gemmserve.engine.functions import find_operator
from gemmserve.engine.functions.operator import tensor_fields
from gemmserve.engine.methods import OperatorMethods
from gemmserve.engine.store.catalog import check_name
from gemmserve.engine.tensor import Tensor, TensorInfo
from gemmserve.engine.weights import WeightsInfo, read_weights
from gemmserve.service.transport import Transport
from gemmserve.service.wire import media, safetensors

DEFAULT_URL = "http://127.0.0.1:8000"
_BINARY = {"Content-Type": media.SAFETENSORS}


class Client(OperatorMethods):
    """Talks to a gemmserve server. Any number of threads may share one.

    `api_key` defaults to the variable GEMMSERVE_API_KEY. A request is tried up to `retries` more
    times, with back-off, while the server is overloaded, restarting or out of reach.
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
        body = safetensors.encode_request(fields, tensor_fields(find_operator(operator)))
        return safetensors.decode_results(
            self._transport.request("POST", f"/{operator}", body, _BINARY)
        )

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        definition = find_operator(operator)
        body = safetensors.encode_request(fields, tensor_fields(definition), with_data=False)
        answer = self._transport.request("POST", f"/{definition.name}/validate", body, _BINARY)
        return {name: TensorInfo(**fields) for name, fields in orjson.loads(answer).items()}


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


def _path(reference: str) -> str:
    check_name(reference.partition("@")[0].partition("/")[0])
    return f"/weights/{quote(reference, safe='')}"
