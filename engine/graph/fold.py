"""Computes on the host what depends on no input: once for constants, and for shapes each time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from gemmserve.engine.errors import GemmserveError, human_size
from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.graph import Graph, Node, Refusals, held, malformed, unsupported
from gemmserve.engine.graph.read import element_type
from gemmserve.engine.settings import MIB
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array, Constant

Arrays = Sequence[Array | None]
Claim = Callable[[int], None]  # takes a result's elements from the budget, before it is made

_BUDGET = 256 * MIB


class Folder:
    """Evaluates nodes, within a budget for all that they allocate."""

    def __init__(self, budget: int = _BUDGET) -> None:
        self._budget = self._left = budget

    def evaluate(self, node: Node, inputs: Arrays) -> Array:
        tensors = [value for value in node.attributes.values() if isinstance(value, Constant)]
        arrays = [*_present(inputs), *(tensor.source() for tensor in tensors)]
        if any(array.dtype.kind not in "biuf" for array in arrays):
            raise unsupported("constants must be booleans, or numbers of 8 bits or more")
        width = 8 if node.op == "Cast" else max((array.itemsize for array in arrays), default=8)
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(FOLDS[node.op](node, inputs, lambda n: self._claim(n * width)))
        except (ValueError, IndexError, TypeError, OverflowError):
            raise malformed("its constant operands do not fit it") from None
        if result.ndim > MAX_RANK:
            raise unsupported(f"tensors may have at most {MAX_RANK} dimensions")
        return result

    def _claim(self, nbytes: int) -> None:
        if nbytes > self._left:
            complaint = f"the constants to compute pass the limit of {human_size(self._budget)}"
            raise GemmserveError(f"{complaint}; store them as initializers", "too_large")
        self._left -= max(nbytes, 0)


def fold_constants(graph: Graph, refusals: Refusals) -> None:
    folder, nodes, constants = Folder(), [], graph.constants
    for node in graph.nodes:
        if node.op not in FOLDS or not all(name in constants for name in node.inputs if name):
            nodes.append(node)
            continue
        try:
            # Not `load`, which would copy a view that is unaligned or transposed.
            inputs = [constants[name].source() if name else None for name in node.inputs]
            constants[node.output] = held(folder.evaluate(node, inputs))
        except GemmserveError as error:
            refusals.add(node, error)
    graph.nodes = nodes


def _present(inputs: Arrays) -> list[Array]:
    return [array for array in inputs if array is not None]


def _constant(node: Node, inputs: Arrays, claim: Claim) -> Array:
    [(name, value)] = node.attributes.items()
    if isinstance(value, Constant):
        return value.source()
    return np.array(value, np.float32 if name == "value_float" else np.int64)


def _constant_of_shape(node: Node, inputs: Arrays, claim: Claim) -> Array:
    shape = shapes.whole_numbers(inputs[0])
    claim(math.prod(shape))
    return np.broadcast_to(node.attributes["value"].source().reshape(()), shape)


def _reshape(node: Node, inputs: Arrays, claim: Claim) -> Array:
    data = _present(inputs)[0]
    claim(0 if data.flags.c_contiguous else data.size)
    return data.reshape(shapes.reshaped(node, data.shape, [*inputs, None][1]))


def _transpose(node: Node, inputs: Arrays, claim: Claim) -> Array:
    [data] = _present(inputs)
    return data.transpose(shapes.permutation(node, data.ndim))


def _cast(node: Node, inputs: Arrays, claim: Claim) -> Array:
    [data], dtype = _present(inputs), element_type(node.attributes["to"])
    if dtype.kind not in "biuf":
        raise unsupported(f"cannot convert to {dtype}")
    claim(0 if data.dtype == dtype else data.size)
    return data.astype(dtype, copy=False)


def _concat(node: Node, inputs: Arrays, claim: Claim) -> Array:
    parts = _present(inputs)
    claim(sum(part.size for part in parts))
    return np.concatenate(parts, node.attributes["axis"], casting="no")


def _gather(node: Node, inputs: Arrays, claim: Claim) -> Array:
    (data, indices), axis = _present(inputs), node.attributes["axis"]
    claim(data.size + data.size // max(data.shape[axis], 1) * indices.size)
    return np.take(data, indices, axis)


def _slice(node: Node, inputs: Arrays, claim: Claim) -> Array:
    data = _present(inputs)[0]
    return data[shapes.spans(node, data.ndim, inputs[1:])]


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _arithmetic(node: Node, inputs: Arrays, claim: Claim) -> Array:
    a, b = _present(inputs)
    if a.dtype != b.dtype:
        raise malformed(f"its operands are {a.dtype} and {b.dtype}, but must have one type")
    claim(math.prod(np.broadcast_shapes(a.shape, b.shape)))
    return _ARITHMETIC[node.op](a, b)


_ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
}
FOLDS: dict[str, Callable[[Node, Arrays, Claim], Array]] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Transpose": _transpose,
    "Cast": _cast,
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    **dict.fromkeys(shapes.RESHAPES, _reshape),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
}
