"""Lines up two sets of tensors whose names, types and layouts may differ for honest reasons."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.fidelity.difference import Difference
from gemmserve.engine.tensors.tensor import Tensor, identity
from gemmserve.kernels.buffers import INT8, UINT8, Array, Shape

QUANTIZED = "_quantized"  # follows the name of real numbers, in that of their integers
# ONNX Runtime's quantizer drops a Relu, so what keeps its name is not yet clamped. This one is.
_DEQUANTIZED = "_DequantizeLinear_Output"

Order = tuple[int, ...]


class IncomparableError(GemmserveError):
    """Says why two tensors cannot be lined up."""


def pair_names(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """For each of our names that has a partner, in their order, that partner."""
    left, right = _by_stem(ours, theirs), _by_stem(theirs, ours)
    pairs = {name: right[stem] for stem, name in left.items() if stem in right}
    loose = _by_spelling(stem for stem in right if stem not in left)
    for spelling, stem in _by_spelling(stem for stem in left if stem not in right).items():
        if spelling in loose:
            pairs[left[stem]] = right[loose[spelling]]
    return {name: pairs[name] for name in ours if name in pairs}


def _by_stem(names: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """What only one side has quantized goes by the name that it had before."""
    known, stems = set(map(_spelling, others)), {name: name for name in names}
    for name in names:
        if _spelling(name) in known:
            continue
        if name.endswith(_DEQUANTIZED):
            stems[name.removesuffix(_DEQUANTIZED)] = stems.pop(name)
        elif name.removesuffix(QUANTIZED) not in stems:
            stems[name.removesuffix(QUANTIZED)] = stems.pop(name)
    return stems


def _spelling(name: str) -> str:
    """What is left of a name once it has been a file's."""
    return re.sub(r"[\W_]+", "_", name.removesuffix(":0")).strip("_")


def _by_spelling(names: Iterable[str]) -> dict[str, str]:
    """Without those that would be spelt alike."""
    spellings = {name: _spelling(name) for name in names}
    counts = Counter(spellings.values())
    return {spelling: name for name, spelling in spellings.items() if counts[spelling] == 1}


def in_one_unit(ours: Tensor, theirs: Tensor | Array) -> tuple[Array, Array, str]:
    """Numbers that can be subtracted, and a note on how they were made so."""
    a, b = ours.data, np.asarray(theirs)
    if isinstance(theirs, Tensor) and theirs.scale is not None:
        if ours.scale is not None and identity(ours.info)[1:] == identity(theirs.info)[1:]:  # type: ignore[index]
            return a, b, "in steps"
        if ours.scale is not None or a.dtype.kind == "f":
            return _reals(ours), theirs.dequantize(), "dequantized"
    if b.dtype.kind == "f":
        if ours.scale is not None:
            return ours.dequantize(), b, "dequantized"
        if a.dtype.kind != "f" or a.itemsize == b.itemsize:
            return a, b, ""
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            return a.astype(narrower), b.astype(narrower), f"as {narrower.name}"
    if a.dtype.kind == "f":
        cure = f"save real numbers, or name it as the model's integers, such as NAME{QUANTIZED}"
        raise IncomparableError(f"the reference is {b.dtype} with no scale; {cure}")
    if {a.dtype, b.dtype} == {UINT8, INT8} and ours.scale is not None:
        return a, (b.view(UINT8) ^ 128).view(a.dtype), f"in steps, {b.dtype} moved by 128"
    return a, b, "" if ours.scale is None else "in steps"


def _reals(tensor: Tensor) -> Array:
    return tensor.data if tensor.scale is None else tensor.dequantize()


def layout_of(ours: Array, theirs: Array) -> tuple[Order, str]:
    """The order of our axes in which theirs lie, with a note. Axes of length 1 do not count.

    Where shapes cannot tell, as for a flat dump or 56 channels of 56×56, the values do.
    """
    axes = tuple(range(ours.ndim))
    orders = {
        (*axes[:1], *axes[2:], *axes[1:2]): "channels last",
        (*axes[:1], *axes[1:][-1:], *axes[1:-1]): "channels first",
        axes: "",
    }
    fitting = [order for order in orders if _fits(ours.transpose(order).shape, theirs.shape)]
    if not fitting:
        shapes = f"{list(ours.shape)} and {list(theirs.shape)}"
        raise IncomparableError(f"the shapes are {shapes}, in any layout that is known")

    def distance(order: Order) -> tuple[float, bool]:
        """Another layout must be much the nearer, to be believed."""
        error = Difference().add(ours.transpose(order), theirs).error
        return error * (1 if order == axes else 2), order != axes

    best = fitting[0] if len(fitting) == 1 else min(fitting, key=distance)
    return best, orders[best]


def _fits(ours: Shape, theirs: Shape) -> bool:
    ours, theirs = (tuple(length for length in shape if length != 1) for shape in (ours, theirs))
    return ours == theirs or (min(len(ours), len(theirs)) == 1 and np.prod(ours) == np.prod(theirs))
