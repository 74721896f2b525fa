"""Each method of the clients as the request that it sends and the way to read the answer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, Unpack
from urllib.parse import quote, urlencode

import numpy as np
import orjson

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.api.model_info import ModelInfo, StepInfo
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.api.weights import WeightsInfo, read_weights
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.images.requests import as_file, each_image
from gemmserve.engine.importers.bundles import is_bundle
from gemmserve.engine.importers.options import ImportFields, ImportOptions
from gemmserve.engine.importers.sources import ModelSource, model_pieces
from gemmserve.engine.ops.parts.rescale import RescaledInfo
from gemmserve.engine.quantizer.report import CalibrationReport
from gemmserve.engine.store.condition import read_condition
from gemmserve.engine.store.history import ModelVersion, previous_digest
from gemmserve.engine.store.names import check_digest, check_name, check_reference
from gemmserve.engine.tensors.operands import TensorLike, lower_keys, read_tensor
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.engine.text.card import TextCard
from gemmserve.service.wire import media, safetensors

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SENDS_TENSORS = {"Content-Type": media.SAFETENSORS}


class RemoteCall(NamedTuple, Generic[Result]):
    method: str
    path: str
    read: Callable[[memoryview], Result]  # the body of a successful answer
    body: Sequence[Bytes] = ()
    headers: Mapping[str, str] = {}
    heed: Callable[[Mapping[str, str]], None] = lambda headers: None  # of a successful answer

    @property
    def size(self) -> int:
        return sum(map(len, self.body))


# Several, each of which is sent what the last one gave.
Calls = Generator[RemoteCall[Any], Any, Result]


def in_steps(made: RemoteCall[Result] | Calls[Result]) -> Calls[Result]:
    result: Result = (yield made) if isinstance(made, RemoteCall) else (yield from made)
    return result


def document(method: Any, make: Callable[..., object]) -> None:
    """Gives a client's method the name, parameters and docstring of what makes its call."""
    signature = inspect.signature(make)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    result = signature.return_annotation.partition("[")[2].removesuffix("]")
    method.__signature__ = inspect.Signature(
        [this, *signature.parameters.values()], return_annotation=result
    )
    method.__name__ = method.__qualname__ = make.__name__.partition("_")[0]
    method.__doc__ = make.__doc__


def devices() -> RemoteCall[dict[str, Any]]:
    """What `GET /devices` answers."""
    return RemoteCall("GET", "/devices", orjson.loads)


def run(operator: str, fields: Mapping[str, Any]) -> RemoteCall[dict[str, Tensor]]:
    path, body, group = _compute(operator, fields, with_data=True)
    read = partial(safetensors.decode_results, group=group)
    return RemoteCall("POST", path, read, body, _SENDS_TENSORS)


def validate(operator: str, fields: Mapping[str, Any]) -> RemoteCall[dict[str, TensorInfo]]:
    path, body, group = _compute(operator, fields, with_data=False)

    def read(answer: memoryview) -> dict[str, TensorInfo]:
        results = orjson.loads(answer)[group] if group else orjson.loads(answer)
        keys = () if group else ("multiplier", "shift")
        derived = [results.pop(key) for key in keys if key in results]
        infos = {name: safetensors.result_info(**fields) for name, fields in results.items()}
        return infos | {"output": RescaledInfo(infos["output"], *derived)} if derived else infos

    return RemoteCall("POST", f"{path}/validate?multipliers=true", read, body, _SENDS_TENSORS)


def put_weights(
    name: str,
    weights: TensorLike,
    *,
    quantize: str | None = None,
    axis: int | None = None,
    if_match: str | None = None,
    if_none_match: str | None = None,
) -> RemoteCall[str]:
    """Stores a tensor, or a dict of them as a group, and returns the digest.

    `if_match=digest` replaces only those contents, and `if_none_match="*"` only creates.
    """
    headers = _SENDS_TENSORS | _conditions(if_match, if_none_match)
    body = safetensors.encode_weights(read_weights(weights))
    return put_file("weights", name, body, quantize=quantize, axis=axis)._replace(headers=headers)


def append_weights(name: str, rows: TensorLike, *, if_match: str | None = None) -> RemoteCall[int]:
    """Adds rows after the last of a stored tensor, and returns the index of the first."""
    new = read_tensor(rows, "rows")
    return RemoteCall(
        "PATCH",
        f"/weights/{check_name(name)}",
        lambda answer: orjson.loads(answer)["shape"][0] - new.shape[0],
        safetensors.encode_weights(read_weights(new)),
        _SENDS_TENSORS | _conditions(if_match),
    )


def get_weights(name: str) -> RemoteCall[Tensor | dict[str, Tensor]]:
    """A tensor, a whole group, or the member `group/key`."""
    accept = {"Accept": media.SAFETENSORS}
    return RemoteCall("GET", _weights_path(name), safetensors.decode_weights, headers=accept)


def describe_weights(name: str) -> RemoteCall[WeightsInfo]:
    return RemoteCall("GET", f"{_weights_path(name)}?scales=all", _read_weights_info)


def list_weights() -> RemoteCall[list[str]]:
    return _list("weights")


def delete_weights(name: str, *, if_match: str | None = None) -> RemoteCall[None]:
    return _delete("weights", name, if_match)


def put_model(
    name: str,
    model: ModelSource,
    *,
    if_match: str | None = None,
    if_none_match: str | None = None,
    **options: Unpack[ImportFields],
) -> RemoteCall[str]:
    """Stores a model, and returns its digest.

    It is a hub id or a folder, which is fetched and converted here, or a file's path or bytes. The
    options are the flags of `push`.
    """
    check_name(name)
    headers = _conditions(if_match, if_none_match)
    body = model_pieces(model, ImportOptions.of(options))
    if is_bundle(body[0]):
        headers["Content-Type"] = media.SAFETENSORS
    return put_file("models", name, body)._replace(headers=headers)


def get_model(name: str) -> RemoteCall[bytes]:
    """The file that was stored, or for a model of several, a bundle that `put` takes."""
    return RemoteCall("GET", model_path(name), bytes, headers={"Accept": media.BINARY})


def describe_model(name: str) -> RemoteCall[ModelInfo]:
    """Its inputs and outputs, and the kernel of each step."""
    return RemoteCall("GET", model_path(name), _read_model_info)


def list_models() -> RemoteCall[list[str]]:
    return _list("models")


def history_of_model(name: str) -> RemoteCall[list[ModelVersion]]:
    """The current model and those before it, the latest first. `NAME@digest` runs each."""

    def read(answer: memoryview) -> list[ModelVersion]:
        listed = ((one["digest"], one["replaced"]) for one in orjson.loads(answer)["history"])
        return [ModelVersion(digest, at and datetime.fromisoformat(at)) for digest, at in listed]

    return RemoteCall("GET", f"/models/{check_name(name)}/history", read)


def rollback_model(
    name: str, digest: str | None = None, *, if_match: str | None = None
) -> Calls[str]:
    """Returns to a model of the history, by default the one before, and gives its digest.

    What it replaces joins the history, so that this can be undone.
    """
    headers = _conditions(if_match)
    if digest is None:  # chosen here, or a retry would go back again
        digest = previous_digest(name, (yield history_of_model(name)))
    path = f"/models/{check_name(name)}/current?digest={(digest := check_digest(digest))}"
    yield RemoteCall("PUT", path, lambda answer: None, headers=headers)
    return digest


def delete_model(name: str, *, if_match: str | None = None) -> RemoteCall[None]:
    """Removes the model, and its history."""
    return _delete("models", name, if_match)


def put_file(kind: str, name: str, body: Sequence[Bytes], **options: object) -> RemoteCall[str]:
    """`kind` is weights or models, here and below."""
    query = urlencode({key: value for key, value in options.items() if value is not None})
    path = f"/{kind}/{check_name(name)}?{query}"
    return RemoteCall("PUT", path, lambda answer: orjson.loads(answer)["digest"], body)


def _list(kind: str) -> RemoteCall[list[str]]:
    return RemoteCall(
        "GET", f"/{kind}", lambda text: [one["name"] for one in orjson.loads(text)[kind]]
    )


def _delete(kind: str, name: str, if_match: str | None) -> RemoteCall[None]:
    path = f"/{kind}/{check_name(name)}"
    return RemoteCall("DELETE", path, lambda answer: None, headers=_conditions(if_match))


def _conditions(if_match: str | None, if_none_match: str | None = None) -> dict[str, str]:
    read_condition(if_match, if_none_match)  # refuses what an engine would
    given = {"If-Match": if_match, "If-None-Match": if_none_match}
    return {name: " ".join(text.split()) for name, text in given.items() if text is not None}


def _compute(
    operator: str, fields: Mapping[str, Any], with_data: bool
) -> tuple[str, list[Bytes], str | None]:
    """The path, the body, and the field that the results will stand under."""
    definition, fields = find_operator(operator), lower_keys(fields)
    path, group = f"/{definition.name}", None
    if definition is Infer:
        path, group = f"{model_path(fields.pop('model', ''), 'model')}/infer", "outputs"
        if "images" in fields:
            files = (as_file(image, field) for image, field in each_image(fields["images"]))
            fields["images"] = [np.frombuffer(file, np.uint8) for file in files]
    return path, safetensors.encode_request(fields, tensor_fields(definition), with_data), group


def _read_weights_info(answer: memoryview) -> WeightsInfo:
    fields = orjson.loads(answer)
    name, digest = fields.pop("name"), fields.pop("digest")
    if "members" not in fields:
        return WeightsInfo(name, digest, TensorInfo(**fields))
    members = {key: TensorInfo(**member) for key, member in fields["members"].items()}
    return WeightsInfo(name, digest, members)


def _read_model_info(answer: memoryview) -> ModelInfo:
    fields = orjson.loads(answer)
    for side in ("inputs", "outputs"):
        fields[side] = {
            key: TensorSpec(
                **spec | {"dtype": np.dtype(spec["dtype"]), "shape": tuple(spec["shape"])}
            )
            for key, spec in fields[side].items()
        }
    steps = (StepInfo(**step | {"shape": tuple(step["shape"])}) for step in fields["steps"])
    card = fields.get("text") and TextCard(**fields["text"])
    image = fields.get("image") and ImageCard(**fields["image"])
    if report := fields.get("calibration"):
        fields["calibration"] = CalibrationReport(**report)
    return ModelInfo(**fields | {"steps": tuple(steps), "text": card, "image": image})


def model_path(reference: str, field: str = "name") -> str:
    return f"/models/{quote(check_reference(reference, field), safe='')}"


def _weights_path(reference: str) -> str:
    check_name(reference.partition("@")[0].partition("/")[0])
    return f"/weights/{quote(reference, safe='')}"
