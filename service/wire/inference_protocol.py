"""The Open Inference Protocol's request and answer, with Triton's binary tensor extension.

A body is JSON, and may be followed by tensors' raw bytes in the order in which it lists them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simdjson

from gemmserve.engine.compile.form import check_count
from gemmserve.engine.errors import GemmserveError, invalid, nested, shorten
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.tensors.safetensors import Bytes, raw_bytes
from gemmserve.engine.tensors.tensor import Tensor, is_whole, parse_shape
from gemmserve.kernels.buffers import Array, DType
from gemmserve.service.wire import json, media
from gemmserve.service.wire.reply import Reply

HEADER_LENGTH = b"inference-header-content-length"
_MAX_CLASSES = 100_000

_DTYPES: dict[str, DType] = {
    f"{name}{bits}": np.dtype(f"<{name[0].lower()}{bits // 8}")
    for name, widths in {
        "FP": (16, 32, 64),
        "INT": (8, 16, 32, 64),
        "UINT": (8, 16, 32, 64),
    }.items()
    for bits in widths
} | {"BOOL": np.dtype(np.bool_)}
DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass
class Asked:
    """How a request wants its answer. Reading the request fills in all but `batched`."""

    batched: bool = True  # whether the model's first axis counts samples
    id: str | None = None
    binary: bool = False
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's parameters

    def is_binary(self, name: str) -> bool:
        return bool(self.outputs.get(name, {}).get("binary_data", self.binary))


def read_request(body: Bytes, json_size: int, asked: Asked) -> dict[str, Any]:
    """The fields of `infer`. Unknown members and parameters are ignored, as the protocol says."""
    document = json.Document(memoryview(body)[:json_size])
    request = _members(document.root, "body")
    parameters = _parameters(document, request, "parameters")
    asked.id, asked.binary = request.get("id"), bool(parameters.get("binary_data_output"))
    if not isinstance(asked.id, str | None):
        raise invalid("id", "must be a string")
    for name, output in _named(request, "outputs") if request.get("outputs") else ():
        asked.outputs[name] = wishes = _parameters(document, output, f"outputs.{name}.parameters")
        if not (is_whole(count := wishes.get("classification", 0)) and count >= 0):
            raise invalid(f"outputs.{name}.parameters.classification", "must be a whole number")
    inputs, rest = {}, memoryview(body)[json_size:]
    for name, described in _named(request, "inputs"):
        inputs[name], rest = _read_input(document, described, rest, f"inputs.{name}")
    document.finish()
    if rest:
        raise _unreadable(f"{len(rest)} bytes follow the last binary input")
    return {
        "inputs": inputs,
        "outputs": [*asked.outputs] or None,
        "device": parameters.get("device"),
        "allow_nan": parameters.get("allow_nan"),
    }


def read_raw_request(body: Bytes, inputs: Mapping[str, TensorSpec], asked: Asked) -> dict[str, Any]:
    """Triton's raw binary request: no JSON, and one sample of the model's only input."""
    if len(inputs) != 1:
        raise _needs_header(f"the model has {len(inputs)} inputs")
    [(name, spec)] = inputs.items()
    shape = [1, *spec.shape[1:]] if asked.batched else list(spec.shape)
    if shape.count(-1) > 1:
        raise _needs_header(f"several axes of {shorten(name)} may have any length")
    unit = abs(math.prod(shape)) * spec.dtype.itemsize
    count, rest = divmod(len(body), unit)
    if rest or not count or (count > 1 and -1 not in shape):
        needed = f"a multiple of {unit}" if -1 in shape else unit
        complaint = f"takes {needed} bytes as {DATATYPES[spec.dtype]} {shape}, not {len(body)}"
        raise invalid(f"inputs.{name}", complaint)
    asked.binary = True
    return {"inputs": {name: np.frombuffer(body, spec.dtype).reshape(shape)}}


def _read_input(
    document: json.Document, described: dict[str, Any], rest: memoryview, field: str
) -> tuple[dict[str, Any], memoryview]:
    """A tensor object, and the binary data that is left."""
    datatype = described.get("datatype")
    dtype = _DTYPES.get(datatype.upper()) if isinstance(datatype, str) else None
    if dtype is None:
        raise invalid(f"{field}.datatype", "must be BOOL or a type of numbers, such as FP32")
    stated = document.plain(described.get("shape"), f"{field}.shape")
    try:
        shape = parse_shape(stated)
    except GemmserveError as error:
        raise nested(field, error) from None
    size = _parameters(document, described, f"{field}.parameters").get("binary_data_size")
    if size is None:
        data = described.get("data")
        if not isinstance(data, simdjson.Array):
            raise invalid(f"{field}.data", "must be a list, or be sent as binary data")
        array = document.array(data, f"{field}.data")
        return {"dtype": dtype, "shape": shape, "data": array}, rest
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise invalid(f"{field}.parameters.binary_data_size", f"must be {needed} for this shape")
    if needed > len(rest):
        raise _unreadable(f"it ends within the data of {shorten(field)}")
    return {"data": np.ndarray(shape, dtype, rest)}, rest[needed:]


def _members(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value, simdjson.Object):
        raise invalid(field, "must be an object")
    return dict(json.members(value, field))


def _named(request: dict[str, Any], field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    items, seen = request.get(field), set()
    if not isinstance(items, simdjson.Array):
        raise invalid(field, "must be a list of objects, each with a name")
    check_count(field, len(items))
    for index, item in enumerate(items):
        described = _members(item, f"{field}.{index}")
        if not isinstance(name := described.get("name"), str) or name in seen:
            raise invalid(f"{field}.{index}.name", "must be a string, and each only once")
        seen.add(name)
        yield name, described


def _parameters(document: json.Document, owner: dict[str, Any], field: str) -> dict[str, Any]:
    given = owner.get("parameters")
    members = {} if given is None else _members(given, field)
    if "shared_memory_region" in members:
        raise invalid(field, "asks for shared memory, which is not supported; use binary data")
    return {key: document.plain(value, f"{field}.{key}") for key, value in members.items()}


def answer(results: Mapping[str, Tensor], model: str, version: str, asked: Asked) -> Reply:
    identity = {"model_name": model, "model_version": version}
    text: list[Bytes] = [json.dumps(identity | ({"id": asked.id} if asked.id else {}))[:-1]]
    raw: list[Bytes] = []
    for index, (name, tensor) in enumerate(results.items()):
        data = tensor.data
        if count := asked.outputs.get(name, {}).get("classification"):
            data = _classes(data, count, asked.batched)
        datatype = DATATYPES.get(data.dtype, "BYTES")
        head = json.dumps({"name": name, "datatype": datatype, "shape": data.shape})[:-1]
        text += [b"," if index else b',"outputs":[', head]
        if asked.is_binary(name):
            raw.append(_length_prefixed(data) if count else raw_bytes(data))
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(raw[-1]))
        else:
            flat = data.reshape(-1)
            text += [
                b',"data":',
                *([json.dumps(flat.tolist())] if count else json.encode_array(flat)),
                b"}",
            ]
    text.append(b"]}")
    reply = Reply([*text, *raw], media.BINARY if raw else media.JSON)
    if raw:
        reply.raw_headers.append((HEADER_LENGTH, b"%d" % sum(map(len, text))))
    return reply


def _classes(scores: Array, count: int, batched: bool) -> Array:
    """Triton's classification extension: `score:index` for the best of each sample.

    Without batching, the whole tensor is one sample.
    """
    batched &= scores.ndim > 0
    rows = scores.reshape(len(scores) if batched else 1, -1)
    if len(rows) * min(count, rows.shape[1]) > _MAX_CLASSES:
        raise GemmserveError(f"classification gives at most {_MAX_CLASSES} results", "too_large")
    best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
    names = np.array(
        [[f"{row[i]!s}:{i}" for i in each] for row, each in zip(rows, best, strict=True)]
    )
    return names if batched else names.reshape(-1)


def _length_prefixed(strings: Array) -> bytes:
    return b"".join(len(text).to_bytes(4, "little") + text.encode() for text in strings.ravel())


def _needs_header(reason: str) -> GemmserveError:
    complaint = f"is 0, but {reason}; start the body with JSON that describes the inputs"
    return invalid("Inference-Header-Content-Length", complaint)


def _unreadable(reason: str) -> GemmserveError:
    return GemmserveError(f"the body does not match its JSON header: {reason}", "unreadable")
