"""A model's tensor as it lies in memory. It is transposed or dequantized only when it must be.

ONNX puts channels first and the kernels put them last. Each node leaves its result in the order
that suits it, so a network of convolutions transposes its input once and nothing after that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.graph.graph import unsupported
from gemmserve.engine.ops.parts import convert
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.engine.tensors.tensor import TensorInfo, along_axis, identity, transposed
from gemmserve.kernels.buffers import FLOAT32, Array, Constant, DType, Shape

Order = tuple[int, ...]


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True, eq=False)
class Placed:
    value: Value
    order: Order  # the model's axis that each of the value's is
    dequantized: bool = False  # the model sees the real numbers that these integers stand for
    _made: dict[Order | None, Placed] = field(default_factory=dict)

    @classmethod
    def plain(cls, value: Value, dequantized: bool = False) -> Placed:
        return cls(value, tuple(range(value.rank)), dequantized)

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        """As the model sees it, like `dtype` and `axis`."""
        return tuple(self.value.shape[self.order.index(axis)] for axis in range(self.rank))

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.dequantized else self.value.dtype

    @property
    def axis(self) -> int | None:
        """What its lists of scales lie along."""
        axis = self.value.info.axis
        return None if axis is None else self.order[axis]

    def is_bytes(self, axis: int | None = None) -> bool:
        """Whether it is real numbers held in 8 bits, with one scale or with a list along `axis`."""
        return self.dequantized and is_8_bit(self.value.dtype) and self.axis in (None, axis)

    def holding(self, value: Value) -> Placed:
        """Another value of this kind and order."""
        return Placed(value, self.order, self.dequantized)

    def described(self, info: TensorInfo, dequantized: bool = False) -> Placed:
        """The same bytes with another quantization, which is given in the model's order."""
        value = Value(self.value.buffer, transposed(info, self.order))
        return Placed(value, self.order, dequantized)

    def transposed(self, axes: Sequence[int]) -> Placed:
        """What the model's own Transpose gives. Nothing moves."""
        return Placed(self.value, tuple(map(axes.index, self.order)), self.dequantized)

    def arranged(self, builder: Builder, order: Sequence[int] | None = None) -> Placed:
        """By default in the model's own order."""
        wanted = tuple(range(self.rank) if order is None else order)
        if wanted == self.order:
            return self
        if wanted not in self._made:
            value = builder.transpose(self.value, [self.order.index(axis) for axis in wanted])
            self._made[wanted] = Placed(value, wanted, self.dequantized)
        return self._made[wanted]

    def literal(self, builder: Builder) -> Placed:
        """Held in the type that the model sees."""
        if not self.dequantized:
            return self
        if None not in self._made:
            self._made[None] = Placed(_dequantize(builder, self.value), self.order)
        return self._made[None]

    def floats(self, builder: Builder) -> Placed:
        if self.dtype != FLOAT32:
            raise unsupported(f"an operand is {self.dtype}, but must be float32")
        return self.literal(builder)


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
    return Value(constant, TensorInfo(info.shape))
