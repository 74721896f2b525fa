"""How operations turn their operands into terms, and terms into results."""

from __future__ import annotations

import math

from gemmserve.engine.compile.assembly import Listing
from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, require
from gemmserve.engine.graph.operation import NodeContext
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.dtypes import DTYPES, HELD_AS
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array, Buffer, Constant, DType, Shape

# A larger constant is left to the device, since the host would derive it anew for each use.
LARGEST_DERIVED = 1 << 16
HOST_COST = 32  # the bytes that a budget is charged for each element of a term on the host


def term_of(operand: View | Value) -> Term:
    """Of its values as they are held. One constant becomes a number, which a table can take in."""
    value = operand.value if isinstance(operand, View) else operand
    buffer = value.buffer.reshape(*value.shape)
    if buffer.dtype not in DTYPES:
        raise unsupported(f"its operands cannot be {buffer.dtype}")
    return Term.of(buffer.load() if isinstance(buffer, Constant) and buffer.size == 1 else buffer)


def few_constants(operand: View) -> Array | None:
    """Its values as they are held, if the host has them and they are cheap to read."""
    buffer = operand.value.buffer
    if isinstance(buffer, Constant) and buffer.size <= LARGEST_DERIVED:
        return buffer.load()
    return None


def compute(node: NodeContext, term: Term, dtype: DType, shape: Shape) -> Value:
    """The term's values as devices hold this type."""
    builder, held = node.builder, HELD_AS.get(dtype, dtype)
    if math.prod(shape) > LARGEST_DERIVED:
        step = Listing(term).step(builder.allocate(held, shape))
        assert step
        buffer: Buffer = builder.emit(step).reshape(*shape)
    elif isinstance(buffer := builder.compute(term, held, shape), Constant):
        node.budget.spend(HOST_COST * buffer.size)
    return Value(buffer, TensorInfo(shape, held))


def computed_like(node: NodeContext, term: Term, like: View, dtype: DType | None = None) -> View:
    """With the shape and order of another tensor, and by default its type."""
    dtype = like.dtype if dtype is None else dtype
    return View(compute(node, term, dtype, like.value.shape), like.order, dtype)


def wrapped(term: Term, dtype: DType) -> Term:
    """The low bits of an integer, as a narrower type reads them."""
    if dtype.kind not in "iu" or (spare := 32 - 8 * dtype.itemsize) <= 0:
        return term
    return term << spare >> spare if dtype.kind == "i" else term & (1 << 32 - spare) - 1


def unless(term: Term, fine: Term, deed: str) -> Term:
    """Fails a request whose data has the model do what has no right answer."""
    return require(term, fine, "inputs", f"make the model {deed}")


def within_int32(term: Term, fine: Term) -> Term:
    return unless(term, fine, "compute an int64 too large for int32, in which devices hold it")


def one_type(*dtypes: DType) -> DType:
    if len(set(dtypes)) > 1:
        names = sorted({dtype.name for dtype in dtypes})
        raise malformed(f"its operands are {' and '.join(names)}, but must have one type")
    return dtypes[0]
