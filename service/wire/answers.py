"""Results in the format that was asked for."""

from __future__ import annotations

import json as python_json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from gemmserve.engine.ops.parts.rescale import RescaledInfo
from gemmserve.engine.tensors.safetensors import Bytes, raw_bytes
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, description_of, quantization_of
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.cpu import floats_as_json
from gemmserve.service.wire import json, media, npy, safetensors
from gemmserve.service.wire.reply import Reply

JSON_BYTES_PER_ELEMENT = 12  # about the most that a number and its comma take
_WRITTEN_AT_ONCE = 1 << 16  # elements, so that other threads get their turn
_MAX_HEADER_SIZE = 7000  # what common proxies pass on


def answer(
    results: Mapping[str, Tensor],
    format: str,
    group: str | None = None,
    memo: dict[Hashable, Any] | None = None,
) -> Reply:
    """`group` is the field that the results stand under, if any.

    `memo` saves work among calls whose results have the same descriptions.
    """
    if format == media.SAFETENSORS:
        memo = {} if memo is None else memo
        if (format, group) not in memo:
            memo[format, group] = safetensors.results_header(results, group)
        header, order = memo[format, group]
        return Reply([header, *[raw_bytes(results[name].data) for name in order]], format)
    if format == media.JSON:
        pieces = _json_results(results)
        return Reply([b'{"%s":' % group.encode(), *pieces, b"}"] if group else pieces, format)
    if len(results) == 1:
        [tensor] = results.values()
        return _with_quantization(Reply(npy.encode(tensor.data), format), _stated(tensor.info))
    reply = Reply(npy.encode_archive({name: one.data for name, one in results.items()}), media.NPZ)
    stated = {name: fields for name, one in results.items() if (fields := _stated(one.info))}
    return _with_quantization(reply, stated)


def _json_results(results: Mapping[str, Tensor]) -> list[Bytes]:
    """An object of tensor objects, in pieces."""
    pieces: list[Bytes] = []
    for name, tensor in results.items():
        described = json.dumps(description_of(tensor.info))[:-1]
        pieces.append(b'%s%s:%s,"data":' % (b"," if pieces else b"{", json.dumps(name), described))
        pieces += [*encode_array(tensor.data), b"}"]
    return [*pieces, b"}"]


def encode_array(array: Array) -> Iterator[Bytes]:
    """Nested lists, in pieces."""
    if array.size <= _WRITTEN_AT_ONCE:
        yield _write(array)
        return
    step = _WRITTEN_AT_ONCE // array[0].size
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        if step:
            yield memoryview(_write(array[start : start + step]))[1:-1]
        else:
            yield from encode_array(array[start])
    yield b"]"


def _write(array: Array) -> bytes:
    dense = np.require(array, FLOAT32 if array.dtype == np.float16 else None, ("C", "A", "E"))
    return floats_as_json(dense) if dense.dtype == FLOAT32 else json.dumps(dense[()])


def describe(results: Mapping[str, TensorInfo], multipliers: bool) -> dict[str, object]:
    described: dict[str, object] = {name: description_of(info) for name, info in results.items()}
    if multipliers and isinstance(output := results.get("output"), RescaledInfo):
        described |= {"multiplier": output.multiplier, "shift": output.shift}
    return described


def _stated(info: TensorInfo) -> dict[str, object]:
    fields = quantization_of(info)
    return {"dtype": info.dtype.name, **fields} if fields else {}


def _with_quantization(reply: Reply, stated: Mapping[str, object]) -> Reply:
    if stated:
        text = json.dumps(stated)
        if len(text) > _MAX_HEADER_SIZE:
            text = json.dumps({"omitted": f"too long for a header; accept {media.SAFETENSORS}"})
        elif not text.isascii():  # a model's own names
            text = python_json.dumps(python_json.loads(text)).encode()
        reply.raw_headers.append((b"gemmserve-output", text.replace(b"\x7f", b"\\u007f")))
    return reply
