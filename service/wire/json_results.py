"""Results as JSON text, in pieces. Their data never becomes Python numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor, description_of
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.cpu import floats_as_text
from gemmserve.service.wire.json import dumps

_PIECE = 1 << 16  # elements written at once, so that other threads get their turn


def encode(results: Mapping[str, Tensor]) -> list[Bytes]:
    """An object of tensor objects."""
    pieces: list[Bytes] = []
    for name, tensor in results.items():
        described = dumps(description_of(tensor.info))[:-1]
        pieces.append(b'%s%s:%s,"data":' % (b"," if pieces else b"{", dumps(name), described))
        pieces += [*encode_array(tensor.data), b"}"]
    return [*pieces, b"}"]


def encode_array(array: Array) -> Iterator[Bytes]:
    if array.size <= _PIECE:
        yield _write(array)
        return
    step = _PIECE // array[0].size
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        if step:
            yield memoryview(_write(array[start : start + step]))[1:-1]
        else:
            yield from encode_array(array[start])
    yield b"]"


def _write(array: Array) -> bytes:
    if array.dtype == FLOAT32:
        return floats_as_text(np.require(array, requirements=("C", "A")))
    return dumps(array if array.ndim else array[()])
