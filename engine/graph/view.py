"""A model's tensor as it lies in memory. It is transposed or dequantized only when it must be.

A model may put channels first, and the kernels put them last. Each node leaves its result in the
order that suits it, so a network of convolutions transposes its input once and nothing after that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value, check_size
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.tensors.dtypes import DTYPES, HELD_AS, is_8_bit
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis, identity, reshaped, transposed
from gemmserve.kernels.buffers import FLOAT32, Array, Buffer, Constant, DType, Shape
from gemmserve.kernels.stage import type_range

Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class View:
    """`shape`, `dtype` and `axis` are as the model sees them, and `value` as devices hold it."""

    value: Value
    order: Order  # the model's axis that each of the value's is
    # Float32 for quantized integers that stand for real numbers, or one of HELD_AS.
    dtype: DType
    _made: dict[Order | None, View] = field(default_factory=dict)

    @classmethod
    def of(
        cls, value: Value, order: Sequence[int] | None = None, dtype: DType | None = None
    ) -> View:
        """By default, the model sees it as it is."""
        order = range(value.rank) if order is None else order
        return cls(value, tuple(order), value.dtype if dtype is None else dtype)

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[self.order.index(axis)] for axis in range(self.rank))

    @property
    def axis(self) -> int | None:
        """What its lists of scales lie along."""
        axis = self.value.info.axis
        return None if axis is None else self.order[axis]

    @property
    def dequantized(self) -> bool:
        """Whether it is real numbers held as integers."""
        return self.dtype == FLOAT32 and self.value.dtype != FLOAT32

    def is_bytes(self, axis: int | None = None) -> bool:
        """Whether it is real numbers held in 8 bits, with one scale or with a list along `axis`."""
        return self.dequantized and is_8_bit(self.value.dtype) and self.axis in (None, axis)

    def holding(self, value: Value) -> View:
        """Another value of this type and order."""
        return View(value, self.order, self.dtype)

    def moved(self, buffer: Buffer) -> View:
        """Elements of its own, in a buffer of its order. It has at most one scale."""
        return self.holding(Value(buffer, reshaped(self.value.info, buffer.shape)))

    def described(self, info: TensorInfo, dtype: DType | None = None) -> View:
        """The same bytes with another quantization, which is given in the model's order."""
        return View.of(Value(self.value.buffer, transposed(info, self.order)), self.order, dtype)

    def transposed(self, axes: Sequence[int]) -> View:
        """With the model's axes in another order. Nothing moves."""
        return View(self.value, tuple(map(axes.index, self.order)), self.dtype)

    def arranged(self, builder: Builder, order: Sequence[int] | None = None) -> View:
        """Moved to lie in this order, by default the model's own."""
        wanted = tuple(range(self.rank) if order is None else order)
        if wanted == self.order:
            return self
        if wanted not in self._made:
            value = builder.transpose(self.value, [self.order.index(axis) for axis in wanted])
            self._made[wanted] = View(value, wanted, self.dtype)
        return self._made[wanted]

    def literal(self, builder: Builder) -> View:
        """With real numbers held as float32."""
        if not self.dequantized:
            return self
        if None not in self._made:
            self._made[None] = self.holding(_dequantize(builder, self.value))
        return self._made[None]

    def floats(self, builder: Builder) -> View:
        if self.dtype != FLOAT32:
            raise unsupported(f"an operand is {self.dtype}, but must be float32")
        return self.literal(builder)


def bare(buffer: Buffer) -> Value:
    """With no quantization."""
    return Value(buffer, TensorInfo(buffer.shape, buffer.dtype))


def as_view(tensor: View | Constant) -> View:
    if isinstance(tensor, View):
        return tensor
    dtype = HELD_AS.get(tensor.dtype, tensor.dtype)
    if dtype not in DTYPES or not tensor.size:
        kind = f"is {tensor.dtype}" if tensor.size else f"has the empty shape {list(tensor.shape)}"
        raise unsupported(f"a tensor that {kind} can be neither an operand nor an output")
    check_size(tensor.shape)
    buffer = tensor if dtype == tensor.dtype else _narrowed(tensor, dtype)
    return View.of(bare(buffer), dtype=tensor.dtype)


def check_held(values: Array, dtype: DType) -> None:
    """Refuses numbers of a type of HELD_AS that a device could not hold."""
    low, high = type_range(HELD_AS[dtype])
    for number in (values.min().item(), values.max().item()):
        if not low <= number <= high:
            raise unsupported(f"devices hold {dtype} as {HELD_AS[dtype]}, which cannot be {number}")


def _narrowed(constant: Constant, dtype: DType) -> Constant:
    check_held(constant.source(), constant.dtype)
    key = (constant.key, dtype.char)
    return Constant(dtype, constant.shape, key, lambda: constant.source().astype(dtype))


def _dequantize(builder: Builder, value: Value) -> Value:
    source, info = value.buffer, value.info
    if not isinstance(source, Constant):
        return convert.dequantize(builder, value)

    @np.errstate(all="ignore")
    def load() -> Array:
        centred = source.load().astype(np.int64) - along_axis(info, info.zero_point)
        reals: Array = centred.astype(FLOAT32) * along_axis(info, info.scale)
        return reals

    constant = Constant(FLOAT32, info.shape, (source.key, identity(info)), load)
    return bare(constant)
