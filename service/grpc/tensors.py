"""`ModelInferRequest` to a request, and outputs to `ModelInferResponse`.

protobuf would copy raw contents into a message and then out of it. So they are cut out of a
request before it is parsed, and are joined to an answer after it has been serialized.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmserve.engine.compile.form import MAX_TENSORS, check_count
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import Array, DType, Shape
from gemmserve.service.grpc.messages import malformed, parse, serialize
from gemmserve.service.wire import inference_protocol as protocol

REQUEST = "ModelInferRequest"

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_RAW_INPUT, _RAW_OUTPUT, _STREAMED_RESPONSE, _ID = 7, 6, 2, 3  # the numbers of these fields
_MOST_FIELDS = 4 * MAX_TENSORS
_WORTH_CUTTING, _LONGEST_KNOWN = 1 << 16, 2048  # bytes
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class _Input(NamedTuple):
    field: str
    dtype: DType
    shape: Shape
    typed: Any  # its data, unless that is among the raw contents


class _Head(NamedTuple):
    """All of a request but its id and its raw contents. Requests share it, and never change it."""

    parameters: protocol.Parameters
    outputs: dict[str, protocol.Parameters]
    inputs: dict[str, _Input]


def cut_raw_contents(data: Bytes) -> tuple[list[Bytes], list[Bytes]]:
    """The pieces of a request without its raw contents, and those. A small one stays whole."""
    if len(data) < _WORTH_CUTTING:
        return [data], []
    rest: list[Bytes] = []
    raw: list[Bytes] = []
    view, end = memoryview(data), 0
    while (start := end) < len(data):
        if len(rest) + len(raw) == _MOST_FIELDS:
            raise GemmserveError(f"the message has over {_MOST_FIELDS} fields", "too_large")
        tag, value = _read_varint(data, start)
        if (kind := tag & 7) == _DELIMITED:
            size, value = _read_varint(data, value)
        elif kind == _VARINT:
            size = _read_varint(data, value)[1] - value
        else:
            size = _FIXED_SIZES.get(kind, len(data))
        if (end := value + size) > len(data):
            raise malformed(REQUEST)
        if tag == _RAW_INPUT << 3 | _DELIMITED:
            raw.append(view[value:end])
        else:
            rest.append(view[start:end])
    return rest, raw


def parse_request(pieces: Sequence[Bytes]) -> Any:
    return parse(REQUEST, b"".join(pieces))


def read_request(message: Any, raw: Sequence[Bytes]) -> protocol.Request:
    """`raw` is what was cut out of the message. It loses its id and its raw contents."""
    identifier, raw = message.id, raw or message.raw_input_contents[:]
    message.ClearField("id")
    message.ClearField("raw_input_contents")
    rest = message.SerializeToString() if len(raw) == len(message.inputs) else b""  # none is typed
    head = _known_head(rest) if rest and len(rest) <= _LONGEST_KNOWN else _read_head(message)
    inputs, contents = {}, iter(raw)
    for name, (field, dtype, shape, typed) in head.inputs.items():
        if typed is not None:
            inputs[name] = typed
        elif (data := next(contents, None)) is not None:
            inputs[name] = protocol.from_raw(data, dtype, shape, field)
        else:
            complaint = "has no data; give it contents, or an entry in raw_input_contents"
            raise invalid(field, complaint, "missing_field")
    if next(contents, None) is not None:
        complaint = "has more entries than there are inputs without contents"
        raise invalid("raw_input_contents", complaint)
    return protocol.Request(identifier, head.parameters, inputs, head.outputs)


def answer(request: protocol.Request, model: str, outputs: Mapping[str, Array]) -> list[Bytes]:
    """In pieces. Fields may follow one another in any order."""
    described = tuple([(name, data.dtype, data.shape) for name, data in outputs.items()])
    pieces: list[Bytes] = [_describe(model, described)]
    if request.id:
        pieces += _field(_ID, request.id.encode())
    for data in outputs.values():
        pieces += _field(_RAW_OUTPUT, protocol.to_raw(data))
    return pieces


def streamed(pieces: Sequence[Bytes], error: str = "", **parameters: str) -> bytes:
    """A `ModelStreamInferResponse` around the pieces of an answer."""
    stated = {key: {"string_param": value} for key, value in parameters.items() if value}
    final = {"triton_final_response": {"bool_param": True}}
    response = _field(
        _STREAMED_RESPONSE, *pieces, serialize("ModelInferResponse", parameters=stated | final)
    )
    return b"".join([serialize("ModelStreamInferResponse", error_message=error), *response])


@lru_cache(maxsize=256)
def _known_head(data: bytes) -> _Head:
    return _read_head(parse(REQUEST, data))


def _read_head(message: Any) -> _Head:
    request = protocol.Request()
    if message.outputs:
        check_count("outputs", len(message.outputs))
    for output in message.outputs:
        request.add_output(output.name, _parameters(output))
    check_count("inputs", len(message.inputs))
    for tensor in message.inputs:
        request.check_input(tensor.name, _parameters(tensor))
        field, typed = f"inputs.{tensor.name}", None
        dtype, shape = protocol.read_type(tensor.datatype, tensor.shape[:], field)
        if tensor.contents.ListFields():
            typed = _read_contents(tensor.contents, dtype, shape, f"{field}.contents")
        request.inputs[tensor.name] = _Input(field, dtype, shape, typed)
    return _Head(_parameters(message), request.outputs, request.inputs)


def _read_contents(contents: Any, dtype: DType, shape: Shape, field: str) -> Any:
    datatype = protocol.DATATYPES[dtype]
    [(given, values), *others] = contents.ListFields()
    if others or given.name != _CONTENTS.get(datatype):
        place = _CONTENTS.get(datatype, "raw_input_contents")
        raise invalid(field, f"is wrong for {datatype}, whose values belong in {place} alone")
    if dtype is protocol.BYTES:
        return protocol.strings(values, shape, field)
    protocol.check_length(len(values), shape, field)
    if dtype.kind in "iu" and dtype.itemsize < 4:  # the engine checks that the values fit
        return {"dtype": dtype, "data": np.asarray(values, np.int64).reshape(shape)}
    return np.asarray(values, dtype).reshape(shape)


def _parameters(owner: Any) -> protocol.Parameters:
    given = owner.parameters
    return {key: value for key in given for _, value in given[key].ListFields()} if given else {}


@lru_cache(maxsize=256)
def _describe(model: str, outputs: tuple[tuple[str, DType, Shape], ...]) -> bytes:
    tensors = [
        {"name": name, "datatype": protocol.DATATYPES[dtype], "shape": shape}
        for name, dtype, shape in outputs
    ]
    return serialize(
        "ModelInferResponse", model_name=model, model_version=protocol.VERSION, outputs=tensors
    )


def _field(number: int, *pieces: Bytes) -> list[Bytes]:
    head, size = [number << 3 | _DELIMITED], sum(map(len, pieces))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *pieces]


def _read_varint(data: Bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise malformed(REQUEST)
