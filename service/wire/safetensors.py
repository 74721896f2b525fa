"""Safetensors, the fast path: tensors travel as they are, and all else as JSON in the metadata."""

from __future__ import annotations

import json as python_json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import DTypeLike

from gemmserve.engine.compile.form import MAX_TENSORS, places
from gemmserve.engine.compile.operator import Arity
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors import safetensors
from gemmserve.engine.tensors.arrays import as_array
from gemmserve.engine.tensors.dtypes import DTYPES, is_ready, type_name
from gemmserve.engine.tensors.operands import Untyped, lower_keys, read_operand, read_tensor
from gemmserve.engine.tensors.safetensors import Bytes, Header
from gemmserve.engine.tensors.tensor import (
    Tensor,
    TensorInfo,
    description_of,
    quantization_of,
    tensor_of,
    widened,
)
from gemmserve.kernels.buffers import Array
from gemmserve.service.wire import dotted, json

_LONG_LIST = 4096  # scales that are better off as a tensor than in the header


def read_header(body: Bytes) -> Header:
    return safetensors.read_header(body, len(body))


def decode_request(header: Header, body: Bytes, arities: Mapping[str, Arity]) -> dict[str, Any]:
    if len(header.entries) > 3 * MAX_TENSORS:
        raise GemmserveError(f"a request may hold at most {MAX_TENSORS} tensors", "too_large")
    text = header.metadata.get("request", "{}")
    fields = json.decode(text.encode(), arities, "the metadata's request")
    parts = [(name, entry.view(body)) for name, entry in header.entries.items()]
    return dotted.nest(fields, parts, arities)


def encode_request(
    fields: Mapping[str, Any], arities: Mapping[str, Arity], with_data: bool = True
) -> list[Bytes]:
    arrays: dict[str, Array] = {}
    request = lower_keys(fields)

    def set_aside(value: Any, name: str) -> Any:
        if with_data and is_ready(value):
            arrays[name] = value
            return {}
        if isinstance(value, Mapping) and not {"data", "shape"} & lower_keys(value).keys():
            return value
        operand = read_operand(value, name)
        if isinstance(operand, Untyped):
            return np.ascontiguousarray(operand.data) if operand.data.ndim else operand.data.item()
        if isinstance(operand, Tensor):
            if not with_data:
                return operand.info
            arrays[name] = operand.data
            return quantization_of(operand.info)
        return operand

    for field in request.keys() & arities.keys():
        items = {
            place.within: set_aside(value, str(place))
            for place, value in places(field, arities[field], request[field])
        }
        named = arities[field] == Arity.NAMED
        request[field] = items if named else items[None] if None in items else [*items.values()]
    return safetensors.write(arrays, {"request": _dump_fields(request)})


def results_header(results: Mapping[str, Tensor], group: str | None) -> tuple[Bytes, list[str]]:
    """An answer's header, and the order in which the results must follow it."""
    order = sorted(results, key=lambda name: -results[name].dtype.itemsize)
    arrays = {f"{group}.{name}" if group else name: results[name].data for name in order}
    response = {name: quantization_of(tensor.info) for name, tensor in results.items()}
    text = json.dumps({group: response} if group else response)
    return safetensors.write(arrays, {"response": text.decode()})[0], order


def decode_results(body: Bytes, group: str | None = None) -> dict[str, Tensor]:
    header = read_header(body)
    response, results = orjson.loads(header.metadata["response"]), {}
    for name, quantization in (response[group] if group else response).items():
        entry = header.entries[f"{group}.{name}" if group else name]
        info = result_info(entry.shape, entry.dtype, **quantization)
        results[name] = tensor_of(entry.view(body), info)
    return results


def result_info(shape: Sequence[int], dtype: DTypeLike, **quantization: Any) -> TensorInfo:
    """A result as an answer describes it. Unlike an operand, a model's may be int64, say."""
    info = TensorInfo(shape, dtype, **quantization)
    return info if np.dtype(dtype) in DTYPES else widened(info, np.dtype(dtype))


def encode_weights(tensors: Mapping[str, Tensor]) -> list[Bytes]:
    """A group, or under the key ALONE one tensor, as `decode_weights` reads it."""
    metadata = {"single": "true"} if ALONE in tensors else {}
    arrays = {key or "weights": tensor.data for key, tensor in tensors.items()}
    quantization = {}
    for key, tensor in zip(list(arrays), tensors.values(), strict=True):
        if fields := quantization_of(tensor.info):
            quantization[key] = fields
        for part, values in fields.items():
            if np.size(values) > _LONG_LIST:
                fields[part] = f"{key}@{part}"
                arrays[fields[part]] = values
    return safetensors.write(
        arrays, {**metadata, "quantization": json.dumps(quantization).decode()}
    )


def decode_weights(body: Bytes) -> Tensor | dict[str, Tensor]:
    header = read_header(body)
    arrays = {name: entry.view(body) for name, entry in header.entries.items()}
    try:
        quantization = orjson.loads(header.metadata.get("quantization", "{}"))
        described = {key: {**fields} for key, fields in quantization.items()}
    except (orjson.JSONDecodeError, AttributeError, TypeError):
        complaint = 'must be a JSON object such as {"key": {"scale": 0.1}}'
        raise invalid("quantization", complaint) from None
    for key, fields in described.items():
        if key not in arrays:
            raise invalid(f"quantization.{key}", "describes a tensor that the file does not hold")
        for part in ("scale", "zero_point"):
            name = fields.get(part)
            if isinstance(name, str) and name in arrays and name not in described:
                fields[part] = arrays.pop(name)
    tensors = {
        key: read_tensor({**described.get(key, {}), "data": data}, key)
        for key, data in arrays.items()
    }
    single = header.metadata.get("single") == "true" and len(tensors) == 1
    return next(iter(tensors.values())) if single else tensors


def _plain(value: object) -> object:
    if isinstance(value, TensorInfo):
        return description_of(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(type(value), "__array__") and not isinstance(value, Tensor):
        return as_array(value).tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if name := type_name(value):
        return name
    cure = "; store a group with weights.put, and pass its name" * isinstance(value, Tensor)
    raise GemmserveError(f"a {type(value).__name__} cannot be sent as an option{cure}")


# Not orjson, which would turn a NaN that the server must refuse into a null.
_dump_fields = python_json.JSONEncoder(default=_plain, separators=(",", ":")).encode
