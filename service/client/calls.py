"""Each method of the clients as the request that it sends and the way to read the answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import numpy as np
import orjson

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.methods import find_operator
from gemmserve.engine.api.models import ModelInfo, StepInfo
from gemmserve.engine.api.weights import WeightsInfo, read_weights
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.importers.sources import ModelSource, model_bytes
from gemmserve.engine.store.catalog import check_name, check_reference
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.service.wire import media, safetensors

Result = TypeVar("Result")

_SENDS_TENSORS = f"Content-Type: {media.SAFETENSORS}\r\n"


class Call(NamedTuple, Generic[Result]):
    method: str
    path: str
    read: Callable[[bytearray], Result]  # the body of a successful answer
    body: Sequence[Bytes] = ()
    headers: str = ""  # whole lines


def devices() -> Call[dict[str, Any]]:
    return Call("GET", "/devices", orjson.loads)


def run(operator: str, fields: Mapping[str, Any]) -> Call[dict[str, Tensor]]:
    path, body, group = _compute(operator, fields, with_data=True)
    read = partial(safetensors.decode_results, group=group)
    return Call("POST", path, read, body, _SENDS_TENSORS)


def validate(operator: str, fields: Mapping[str, Any]) -> Call[dict[str, TensorInfo]]:
    path, body, group = _compute(operator, fields, with_data=False)

    def read(answer: bytearray) -> dict[str, TensorInfo]:
        results = orjson.loads(answer)[group] if group else orjson.loads(answer)
        return {name: TensorInfo(**described) for name, described in results.items()}

    return Call("POST", f"{path}/validate", read, body, _SENDS_TENSORS)


def put_file(kind: str, name: str, body: Sequence[Bytes], **options: object) -> Call[str]:
    """`kind` is weights or models, here and below."""
    query = urlencode({key: value for key, value in options.items() if value is not None})
    path = f"/{kind}/{check_name(name)}?{query}"
    return Call("PUT", path, lambda answer: orjson.loads(answer)["digest"], body)


def list_names(kind: str) -> Call[list[str]]:
    return Call("GET", f"/{kind}", lambda text: [one["name"] for one in orjson.loads(text)[kind]])


def delete(kind: str, name: str) -> Call[None]:
    return Call("DELETE", f"/{kind}/{check_name(name)}", lambda answer: None)


def put_weights(name: str, weights: Any, quantize: str | None, axis: int | None) -> Call[str]:
    body = safetensors.encode_weights(read_weights(weights))
    call = put_file("weights", name, body, quantize=quantize, axis=axis)
    return call._replace(headers=_SENDS_TENSORS)


def get_weights(name: str) -> Call[Tensor | dict[str, Tensor]]:
    accept = f"Accept: {media.SAFETENSORS}\r\n"
    return Call("GET", _weights_path(name), safetensors.decode_weights, headers=accept)


def describe_weights(name: str) -> Call[WeightsInfo]:
    return Call("GET", _weights_path(name), _read_weights_info)


def put_model(name: str, model: ModelSource) -> Call[str]:
    return put_file("models", name, [model_bytes(model)])


def get_model(name: str) -> Call[bytes]:
    return Call("GET", _model_path(name), bytes, headers=f"Accept: {media.BINARY}\r\n")


def describe_model(name: str) -> Call[ModelInfo]:
    return Call("GET", _model_path(name), _read_model_info)


def _compute(
    operator: str, fields: Mapping[str, Any], with_data: bool
) -> tuple[str, list[Bytes], str | None]:
    """The path, the body, and the field that the results will stand under."""
    definition, fields = find_operator(operator), lower_keys(fields)
    path, group = f"/{definition.name}", None
    if definition is Infer:
        path, group = f"{_model_path(fields.pop('model', ''), 'model')}/infer", "outputs"
    return path, safetensors.encode_request(fields, tensor_fields(definition), with_data), group


def _read_weights_info(answer: bytearray) -> WeightsInfo:
    fields = orjson.loads(answer)
    name, digest = fields.pop("name"), fields.pop("digest")
    if "members" not in fields:
        return WeightsInfo(name, digest, TensorInfo(**fields))
    members = {key: TensorInfo(**member) for key, member in fields["members"].items()}
    return WeightsInfo(name, digest, members)


def _read_model_info(answer: bytearray) -> ModelInfo:
    fields = orjson.loads(answer)
    for side in ("inputs", "outputs"):
        fields[side] = {
            key: TensorSpec(np.dtype(spec["dtype"]), tuple(spec["shape"]))
            for key, spec in fields[side].items()
        }
    steps = (StepInfo(**step | {"shape": tuple(step["shape"])}) for step in fields["steps"])
    return ModelInfo(**fields | {"steps": tuple(steps)})


def _model_path(reference: str, field: str = "name") -> str:
    return f"/models/{quote(check_reference(reference, field), safe='')}"


def _weights_path(reference: str) -> str:
    check_name(reference.partition("@")[0].partition("/")[0])
    return f"/weights/{quote(reference, safe='')}"
