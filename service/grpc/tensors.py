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

REQUEST, RESPONSE = "ModelInferRequest", "ModelInferResponse"
LONGEST_KNOWN = 2048  # bytes of a head that is parsed only once

_VARINT, _DELIMITED, _SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_RAW_INPUT, _RAW_OUTPUT, _STREAMED_RESPONSE, _ID = 7, 6, 2, 3  # the numbers of these fields
_RAW_INPUT_TAG, _ID_TAG = (number << 3 | _DELIMITED for number in (_RAW_INPUT, _ID))
_MOST_FIELDS = 4 * MAX_TENSORS
_COPIED_AT_MOST = 1 << 16  # bytes
_FINAL = serialize(RESPONSE, parameters={"triton_final_response": {"bool_param": True}})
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


class Head(NamedTuple):
    """All of a request but its id and its raw contents. Requests share it, and never change it."""

    model: str
    version: str
    parameters: protocol.Parameters
    outputs: dict[str, protocol.Parameters]
    inputs: dict[str, _Input]
    key: bytes | None  # itself as it was sent, if that is short and holds no data


class Parts(NamedTuple):
    head: list[Bytes]  # its fields, as they were sent
    id: str
    raw: list[Bytes]


def cut(data: Bytes) -> Parts:
    """Large contents stay where they lie. Small ones are copied, which aligns them."""
    head: list[Bytes] = []
    raw: list[Bytes] = []
    view = data if len(data) <= _COPIED_AT_MOST else memoryview(data)
    identifier, end, length = "", 0, len(data)
    try:
        for _ in range(_MOST_FIELDS):
            if (start := end) == length:
                return Parts(head, identifier, raw)
            tag, size, value = data[start], data[start + 1], start + 2
            if tag & 0x87 != _DELIMITED or size & 0x80:  # or each took one byte, as is usual
                tag, size, value = _read_field(data, start)
            if (end := value + size) > length:
                raise malformed(REQUEST)
            if tag == _RAW_INPUT_TAG:
                raw.append(view[value:end])
            elif tag == _ID_TAG:
                identifier = str(view[value:end], "utf-8")
            else:
                head.append(view[start:end])
    except (LookupError, UnicodeDecodeError):
        raise malformed(REQUEST) from None
    raise GemmserveError(f"the message has over {_MOST_FIELDS} fields", "too_large")


def read_head(fields: Sequence[Bytes]) -> Head:
    data = b"".join(fields)
    return _known_head(data) if len(data) <= LONGEST_KNOWN else _read_head(data)


def read_request(head: Head, parts: Parts) -> protocol.Request:
    inputs, contents = {}, iter(parts.raw)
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
    return protocol.Request(parts.id, head.parameters, inputs, head.outputs, head.key)


def answer(request: protocol.Request, model: str, outputs: Mapping[str, Array]) -> list[Bytes]:
    """In pieces. Fields may follow one another in any order."""
    described = tuple([(name, data.dtype, data.shape) for name, data in outputs.items()])
    pieces: list[Bytes] = [_describe(model, described)]
    if request.id:
        pieces += _field(_ID, request.id.encode())
    for data in outputs.values():
        pieces += _field(_RAW_OUTPUT, protocol.to_raw(data))
    return pieces


@lru_cache(maxsize=256)
def report(digest: str, device: str) -> bytes:
    """One more piece, which tells what ran and where. Triton's clients show no trailers."""
    return _strings(gemmserve_digest=digest, gemmserve_device=device)


def streamed(pieces: Sequence[Bytes], error: str = "") -> bytes:
    """A `ModelStreamInferResponse` around the pieces of an answer."""
    response = _field(_STREAMED_RESPONSE, *pieces, _FINAL)
    return b"".join([serialize("ModelStreamInferResponse", error_message=error), *response])


def streamed_error(identifier: str, error: GemmserveError) -> bytes:
    pieces = [*_field(_ID, identifier.encode()), _strings(gemmserve_code=error.code)]
    return streamed(pieces, str(error))


def _strings(**parameters: str) -> bytes:
    return serialize(RESPONSE, parameters={k: {"string_param": v} for k, v in parameters.items()})


def _read_head(data: bytes) -> Head:
    message, request = parse(REQUEST, data), protocol.Request()
    if message.outputs:
        check_count("outputs", len(message.outputs))
    for output in message.outputs:
        request.add_output(output.name, _parameters(output))
    check_count("inputs", len(message.inputs))
    key = data if len(data) <= LONGEST_KNOWN else None
    for tensor in message.inputs:
        request.check_input(tensor.name, _parameters(tensor))
        field, typed = f"inputs.{tensor.name}", None
        dtype, shape = protocol.read_type(tensor.datatype, tensor.shape[:], field)
        if tensor.contents.ListFields():
            typed, key = _read_contents(tensor.contents, dtype, shape, f"{field}.contents"), None
        request.inputs[tensor.name] = _Input(field, dtype, shape, typed)
    model, version = message.model_name, message.model_version
    return Head(model, version, _parameters(message), request.outputs, request.inputs, key)


_known_head = lru_cache(maxsize=256)(_read_head)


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
    return serialize(RESPONSE, model_name=model, model_version=protocol.VERSION, outputs=tensors)


def _field(number: int, *pieces: Bytes) -> list[Bytes]:
    head, size = [number << 3 | _DELIMITED], sum(map(len, pieces))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *pieces]


def _read_field(data: Bytes, start: int) -> tuple[int, int, int]:
    """Its tag, and the size and the start of its value."""
    tag, value = _read_varint(data, start)
    if (kind := tag & 7) == _DELIMITED:
        return tag, *_read_varint(data, value)
    return tag, _read_varint(data, value)[1] - value if kind == _VARINT else _SIZES[kind], value


def _read_varint(data: Bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[start]) < 0x80:
        return value, start + 1
    value &= 0x7F
    for index in range(1, 10):
        value |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            return value, start + index + 1
    raise malformed(REQUEST)
