"""The Open Inference Protocol over HTTP, with Triton's binary tensor extension.

A body is JSON, and may be followed by tensors' raw bytes in the order in which it lists them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import simdjson

from gemmserve.engine.compile.form import check_count
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import is_whole
from gemmserve.kernels.buffers import FLOAT32, Array, Shape
from gemmserve.service.wire import answers, json, media
from gemmserve.service.wire.inference_protocol import (
    BFLOAT16,
    BYTES,
    DATATYPES,
    VERSION,
    Parameters,
    Request,
    from_raw,
    read_type,
    strings,
    to_raw,
)
from gemmserve.service.wire.reply import Reply

HEADER_LENGTH = b"inference-header-content-length"


def read_request(body: Bytes, json_size: int) -> Request:
    document = json.Document(memoryview(body)[:json_size])
    members = _members(document.root, "body")
    request = Request(members.get("id"), _parameters(document, members, "parameters"))
    if not isinstance(request.id, str | None):
        raise invalid("id", "must be a string")
    for name, output in _named(members, "outputs") if members.get("outputs") else ():
        request.add_output(name, _parameters(document, output, f"outputs.{name}.parameters"))
    rest = memoryview(body)[json_size:]
    for name, described in _named(members, "inputs"):
        field = f"inputs.{name}"
        parameters = _parameters(document, described, f"{field}.parameters")
        request.check_input(name, parameters)
        size = parameters.get("binary_data_size")
        request.inputs[name], rest = _read_input(document, described, size, rest, field)
    document.finish()
    if rest:
        raise _unreadable(f"{len(rest)} bytes follow the last binary input")
    return request


def read_raw_request(body: Bytes, inputs: Mapping[str, TensorSpec], batched: bool) -> Request:
    """Triton's raw binary request: no JSON, and one sample of the model's only input."""
    inputs = {name: spec for name, spec in inputs.items() if not spec.optional}
    if len(inputs) != 1:
        raise _needs_header(f"the model has {len(inputs)} inputs")
    [(name, spec)] = inputs.items()
    request = Request(parameters={"binary_data_output": True})
    if spec.dtype is BYTES:
        request.inputs[name] = strings([body], (1, 1), name)
        return request
    shape = [1, *spec.shape[1:]] if batched else list(spec.shape)
    if shape.count(-1) > 1:
        raise _needs_header(f"several axes of {shorten(name)} may have any length")
    unit = abs(math.prod(shape)) * spec.dtype.itemsize
    count, rest = divmod(len(body), unit)
    if rest or not count or (count > 1 and -1 not in shape):
        needed = f"a multiple of {unit}" if -1 in shape else unit
        complaint = f"takes {needed} bytes as {DATATYPES[spec.dtype]} {shape}, not {len(body)}"
        raise invalid(f"inputs.{name}", complaint)
    request.inputs[name] = np.frombuffer(body, spec.dtype).reshape(shape)
    return request


def is_binary(request: Request, output: str) -> bool:
    usual = request.parameters.get("binary_data_output")
    return bool(request.outputs.get(output, {}).get("binary_data", usual))


def answer(request: Request, model: str, outputs: Mapping[str, Array]) -> Reply:
    identity = {"model_name": model, "model_version": VERSION}
    text: list[Bytes] = [json.dumps(identity | ({"id": request.id} if request.id else {}))[:-1]]
    raw: list[Bytes] = []
    for index, (name, data) in enumerate(outputs.items()):
        head = json.dumps({"name": name, "datatype": DATATYPES[data.dtype], "shape": data.shape})
        text += [b"," if index else b',"outputs":[', head[:-1]]
        if is_binary(request, name):
            raw.append(to_raw(data))
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(raw[-1]))
        else:
            flat = data.reshape(-1)
            is_text = data.dtype == BYTES
            listed = [json.dumps(flat.tolist())] if is_text else answers.encode_array(flat)
            text += [b',"data":', *listed, b"}"]
    text.append(b"]}")
    reply = Reply([*text, *raw], media.BINARY if raw else media.JSON)
    if raw:
        reply.raw_headers.append((HEADER_LENGTH, b"%d" % sum(map(len, text))))
    return reply


def _read_input(
    document: json.Document, described: dict[str, Any], size: Any, rest: memoryview, field: str
) -> tuple[Any, memoryview]:
    """The input, and the binary data that is left."""
    stated = document.plain(described.get("shape"), f"{field}.shape")
    dtype, shape = read_type(described.get("datatype"), stated, field)
    if size is not None:
        if not is_whole(size) or size < 0:
            raise invalid(f"{field}.parameters.binary_data_size", "must be a whole number")
        if size > len(rest):
            raise _unreadable(f"it ends within the data of {shorten(field)}")
        tensor = from_raw(rest[:size], dtype, shape, f"{field}.parameters.binary_data_size")
        return tensor, rest[size:]
    data, field = described.get("data"), f"{field}.data"
    if not isinstance(data, simdjson.Array):
        raise invalid(field, "must be a list, or be sent as binary data")
    if dtype is BYTES:
        return _read_strings(document.plain(data, field), shape, field), rest
    stated = FLOAT32 if dtype is BFLOAT16 else dtype
    return {"dtype": stated, "shape": shape, "data": document.array(data, field)}, rest


def _read_strings(items: list[Any], shape: Shape, field: str) -> Array:
    """They are flat, or nested as the shape says."""
    for length in shape[1:]:
        if all(isinstance(row, list) and len(row) == length for row in items):
            items = [item for row in items for item in row]
    if not all(isinstance(item, str) for item in items):
        raise invalid(field, f"must hold strings, in one list or nested as {list(shape)}")
    return strings(items, shape, field)


def _members(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value, simdjson.Object):
        raise invalid(field, "must be an object")
    return dict(json.members(value, field))


def _named(request: dict[str, Any], field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    items = request.get(field)
    if not isinstance(items, simdjson.Array):
        raise invalid(field, "must be a list of objects, each with a name")
    check_count(field, len(items))
    for index, item in enumerate(items):
        described = _members(item, f"{field}.{index}")
        if not isinstance(name := described.get("name"), str):
            raise invalid(f"{field}.{index}.name", "must be a string")
        yield name, described


def _parameters(document: json.Document, owner: dict[str, Any], field: str) -> Parameters:
    given = owner.get("parameters")
    members = {} if given is None else _members(given, field)
    return {key: document.plain(value, f"{field}.{key}") for key, value in members.items()}


def _needs_header(reason: str) -> GemmserveError:
    complaint = f"is 0, but {reason}; start the body with JSON that describes the inputs"
    return invalid("Inference-Header-Content-Length", complaint)


def _unreadable(reason: str) -> GemmserveError:
    return GemmserveError(f"the body does not match its JSON header: {reason}", "unreadable")
