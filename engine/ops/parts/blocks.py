"""Cuts a long axis into blocks that are lowered one after another, and so share their scratch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.tensors.tensor import TensorInfo, sliced

_MOST_BLOCKS = 256  # each adds steps to the program
_SHARE_OF_SCRATCH = 4  # leaves room for a block's other intermediates


def spans(builder: Builder, length: int, nbytes: int, block_bytes: int) -> list[range]:
    """Even spans of an axis, where an intermediate would take `nbytes` for all of it."""
    block_bytes = min(block_bytes, builder.limits.max_scratch_size // _SHARE_OF_SCRATCH)
    count = min(-(-nbytes // max(block_bytes, 1)), _MOST_BLOCKS)
    step = -(-length // count)
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def cut(builder: Builder, value: Value, axis: int, span: range) -> Value:
    """`axis` counts from the end. A value that broadcasts along it is returned whole."""
    if value.rank < -axis or value.shape[axis] in (1, len(span)):
        return value
    axis += value.rank
    return Value(builder.cut(value.buffer, axis, span), sliced(value.info, axis, span))


def join(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Undoes `cut`."""
    buffer = builder.concat([part.buffer for part in parts], axis := axis % parts[0].rank)
    infos = [part.info for part in parts]
    scale, zero_point = (_joined(infos, name, axis) for name in ("scale", "zero_point"))
    listed = axis if infos[0].axis is None else infos[0].axis
    return Value(buffer, TensorInfo(buffer.shape, buffer.dtype, scale, zero_point, listed))


def _joined(infos: Sequence[TensorInfo], name: str, axis: int) -> ArrayLike | None:
    """A block of one row has numbers where a longer one has lists."""
    each: list[ArrayLike] = [getattr(info, name) for info in infos]
    if any(values is None for values in each):
        return None
    if infos[0].axis not in (None, axis) or all(np.ndim(v) == 0 and v == each[0] for v in each):
        return each[0]
    pairs = zip(each, infos, strict=True)
    return np.concatenate([np.broadcast_to(values, info.shape[axis]) for values, info in pairs])
