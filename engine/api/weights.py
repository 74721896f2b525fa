"""Stored weights, as an engine's users see them."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.condition import Condition, read_condition
from gemmserve.engine.store.names import check_name
from gemmserve.engine.store.record import ALONE, Member, select
from gemmserve.engine.tensors.operands import TENSOR_FIELDS, TensorLike, read_tensor
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, is_whole, tensor_of
from gemmserve.kernels.buffers import FLOAT32, INT8

MAX_MEMBERS = 10_000

_append_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()  # by name


@dataclass(frozen=True)
class WeightsInfo:
    """What a name holds: the description of one tensor, or of a group's members by key."""

    name: str
    digest: str
    contents: TensorInfo | dict[str, TensorInfo]


class Weights:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def put(
        self,
        name: str,
        weights: TensorLike,
        *,
        quantize: str | None = None,
        axis: int | None = None,
        if_match: str | None = None,
        if_none_match: str | None = None,
    ) -> str:
        """Stores a tensor, or a dict of them as a group, and returns the digest.

        `quantize="int8"` makes floats symmetric int8, with a scale for each index of `axis`, or
        one for all without it. In a group, vectors such as biases stay as they are.

        `if_match=digest` replaces only those contents, and `if_none_match="*"` only creates.
        """
        condition = read_condition(if_match, if_none_match)
        return store_weights(self._catalog, name, weights, quantize, axis, condition).digest

    def append(self, name: str, rows: TensorLike, *, if_match: str | None = None) -> int:
        """Adds rows after the last of a stored tensor, and returns the index of the first.

        Floats that join int8 rows are quantized as `put` does with `axis=0`. Of appends that come
        at once, each is made whole, one after another.
        """
        new = read_tensor(rows, "rows")
        whole = append_rows(self._catalog, name, new, read_condition(if_match)).contents
        assert isinstance(whole, TensorInfo)
        return whole.shape[0] - new.shape[0]

    def get(self, name: str) -> Tensor | dict[str, Tensor]:
        """A tensor, a whole group, or the member `group/key`."""
        members = select(*self._catalog.resolve(name, "name"))
        if isinstance(members, Member):
            return members.tensor()
        return {key: member.tensor() for key, member in members.items()}

    def describe(self, name: str) -> WeightsInfo:
        record, key = self._catalog.resolve(name, "name")
        members = select(record, key)
        if isinstance(members, Member):
            return WeightsInfo(name, record.digest, members.info)
        return WeightsInfo(name, record.digest, {key: one.info for key, one in members.items()})

    def list(self) -> list[str]:
        return self._catalog.names()

    def delete(self, name: str, *, if_match: str | None = None) -> None:
        self._catalog.delete(name, read_condition(if_match))


def store_weights(
    catalog: Catalog,
    name: str,
    weights: Any,
    quantize: str | None,
    axis: int | None,
    condition: Condition | None = None,
) -> WeightsInfo:
    check_name(name)
    tensors = read_weights(weights)
    if quantize is not None:
        tensors = _quantize_all(tensors, quantize, axis)
    elif axis is not None:
        raise invalid("axis", "goes with quantize, or with a tensor's list of scales")
    infos = {key: tensor.info for key, tensor in tensors.items()}
    return WeightsInfo(name, catalog.put(name, tensors, condition), infos.get(ALONE, infos))


def append_rows(
    catalog: Catalog, name: str, new: Tensor, condition: Condition | None
) -> WeightsInfo:
    check_name(name)
    with _append_locks.setdefault(name, threading.Lock()):  # only saves work: the store decides
        catalog.refresh()
        while True:
            record = catalog.get(name)
            if condition:
                condition.check(name, record.digest)
            if record.is_group:
                raise invalid("name", "holds a group; store the rows under a name of their own")
            try:
                old = record.members[ALONE]
                whole = _joined(tensor_of(old.map(), old.info), new)
                digest = catalog.put(name, {ALONE: whole}, read_condition(record.digest))
                return WeightsInfo(name, digest, whole.info)
            except GemmserveError as error:
                if error.code not in ("precondition_failed", "replaced"):
                    raise
                catalog.forget(record)  # another change came first


def _joined(old: Tensor, new: Tensor) -> Tensor:
    """Every row keeps its real values."""
    if not old.shape or not new.shape or new.shape[1:] != old.shape[1:]:
        shapes = f"has shape {list(new.shape)}, but the stored tensor has {list(old.shape)}"
        raise invalid("rows", f"{shapes}; they must have a first axis, and differ only in that")
    by_rows = old.scale is not None and old.axis in (None, 0)
    if by_rows and (old.dtype, new.dtype) == (INT8, FLOAT32) and not np.any(old.zero_point):
        new = quantize_symmetric(new, 0, "rows")
    if new.dtype != old.dtype:
        raise invalid("rows", f"is {new.dtype}, but the stored rows are {old.dtype}; convert it")
    scale, zero_point, axis = old.scale, old.zero_point, old.axis
    if by_rows and new.scale is not None and new.axis in (None, 0):
        scale = _by_row(old.scale, new.scale, len(old.data), len(new.data))
        zero_point = _by_row(old.zero_point, new.zero_point, len(old.data), len(new.data))
        axis = 0
    elif axis == 0 or not _quantized_alike(old, new):
        cure = "give both a scale for each row, or both the same quantization"
        raise invalid("rows", f"is not quantized as the stored rows are; {cure}")
    return Tensor(np.concatenate([old.data, new.data]), scale, zero_point, axis)


def _quantized_alike(old: Tensor, new: Tensor) -> bool:
    pairs: Any = (old.scale, new.scale), (old.zero_point, new.zero_point)
    return old.axis == new.axis and all(np.array_equal(*pair) for pair in pairs)


def _by_row(old: Any, new: Any, old_rows: int, new_rows: int) -> Any:
    """Scales or zero points. One that all rows share stays one."""
    if np.ndim(old) == np.ndim(new) == 0 and old == new:
        return old
    return np.concatenate([np.broadcast_to(old, old_rows), np.broadcast_to(new, new_rows)])


def read_weights(weights: Any) -> dict[str, Tensor]:
    """The members of a group, or a lone tensor under the key ALONE."""
    if not isinstance(weights, Mapping) or is_tensor_object(weights):
        return {ALONE: read_tensor(weights, "weights")}
    if not 0 < len(weights) <= MAX_MEMBERS:
        raise invalid("weights", f"must hold from 1 to {MAX_MEMBERS} tensors")
    for key in weights:
        if not (isinstance(key, str) and 0 < len(key) <= 255 and key.isprintable()) or "@" in key:
            raise invalid("weights", "must have keys of 1 to 255 printable characters, without @")
    return {key: read_tensor(value, key) for key, value in weights.items()}


def is_tensor_object(fields: Mapping[Any, Any]) -> bool:
    """Tells `{"data": …, "scale": …}` from a group, whose members may have such keys too."""
    names = {str(key).lower(): value for key, value in fields.items()}
    return not any(isinstance(value, Tensor | Mapping) for value in names.values()) and (
        "data" in names or (bool(names) and names.keys() <= set(TENSOR_FIELDS))
    )


def quantize_symmetric(tensor: Tensor, axis: int | None, field: str) -> Tensor:
    """Int8 with `scale = f32(max|x| / 127)`, or 1 if that is zero or subnormal, ties to even."""
    data, rank = tensor.data, tensor.data.ndim
    if axis is not None and not (is_whole(axis) and -rank <= axis < rank):
        raise invalid("axis", f"must index the {rank} dimensions of {shorten(field)}")
    others = tuple(i for i in range(rank) if axis is None or i != axis % rank)
    largest = np.maximum(data.max(others, keepdims=True), -data.min(others, keepdims=True))
    if not np.isfinite(largest).all():
        raise invalid(field, "holds NaN or an infinity, which cannot be quantized")
    scale = largest / np.float32(127)
    scale = np.where(scale < np.finfo(FLOAT32).smallest_normal, np.float32(1), scale)
    result = np.empty(data.shape, INT8)
    # In pieces, so that no float copy of a large tensor exists.
    with np.nditer(
        [data, scale, result],
        ["external_loop", "buffered"],
        [["readonly"], ["readonly"], ["writeonly"]],
        buffersize=1 << 16,
    ) as pieces:
        for values, scales, out in pieces:
            out[...] = np.rint(values / scales)
    return Tensor(result, scale.reshape(-1), axis=axis)


def _quantize_all(tensors: dict[str, Tensor], to: str, axis: int | None) -> dict[str, Tensor]:
    if not isinstance(to, str) or to.lower() != "int8":
        raise invalid("quantize", "must be int8")
    chosen = {
        key: quantize_symmetric(tensor, axis, key or "weights")
        for key, tensor in tensors.items()
        if tensor.dtype == FLOAT32 and (key == ALONE or len(tensor.shape) > 1)
    }
    if not chosen:
        raise invalid("quantize", "needs float weights; leave it out to store these as they are")
    return tensors | chosen
