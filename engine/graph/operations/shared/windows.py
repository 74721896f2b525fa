"""What convolutions and pools share: a sliding window, and signals seen as images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import Order, View
from gemmserve.engine.ops.parts.pool import Sliding
from gemmserve.kernels.buffers import DType


class Same(Enum):
    """Padding that gives a result for every stride. It says where an odd pixel of it goes."""

    AFTER = 1
    BEFORE = 2


@dataclass(frozen=True)
class WindowSpec:
    """Each list has an entry for each of one or two axes, or is empty for the default."""

    size: tuple[int, ...] = ()  # a convolution's is that of its weights
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] | Same = ()  # all those before, and then all those after
    ceil: bool = False  # a pool's last window may overhang
    channels_last: bool = False  # the model has NHWC and OHWI, and not NCHW and OIHW

    def order(self, rank: int) -> Order:
        """The order in which the kernels want the model's axes."""
        return tuple(range(rank)) if self.channels_last else (0, *range(2, rank), 1)

    def as_image(self, builder: Builder, tensor: View) -> Value:
        """NHWC, or OHWI for weights. A signal of one dimension becomes one row."""
        if tensor.rank not in (3, 4):
            raise unsupported("windows must have one or two dimensions")
        value = tensor.arranged(builder, self.order(tensor.rank)).value
        if tensor.rank == 4:
            return value
        axis = value.info.axis
        return value.reshape((value.shape[0], 1, *value.shape[1:]), axis and axis + 1)

    def from_image(self, value: Value, rank: int, dtype: DType) -> View:
        if rank == 3:
            value = value.reshape((value.shape[0], *value.shape[2:]))
        return View(value, self.order(rank), dtype)

    def plane(self, tensor: View) -> tuple[int, ...]:
        return tensor.shape[1:-1] if self.channels_last else tensor.shape[2:]

    def sliding(self, source: View, size: Sequence[int]) -> Sliding:
        """In two dimensions, with any automatic padding worked out."""
        count = source.rank - 2
        pair = partial(for_two_axes, count)
        given = {"size": size, "strides": self.strides, "dilations": self.dilations}
        fields = {name: pair(numbers, 1) for name, numbers in given.items()}
        window = Sliding.parse(fields)
        if not isinstance(self.pads, Same):
            pads = pair(self.pads[:count], 0) + pair(self.pads[count:], 0)
            return Sliding.parse({**fields, "pads": pads, "ceil": self.ceil})
        axes = zip(pair(self.plane(source), 1), window.strides, window.reach, strict=True)
        totals = [max(0, (n - 1) // stride * stride + reach - n) for n, stride, reach in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return Sliding.parse(
            {**fields, "pads": less + more if self.pads is Same.AFTER else more + less}
        )


def for_two_axes(count: int, numbers: Sequence[int], default: int = 0) -> tuple[int, ...]:
    """Of a window that has `count` axes. It may leave the numbers out."""
    if len(numbers) not in (0, count) or min(numbers, default=0) < 0:
        complaint = f"its window needs {count} of each number and twice as many pads"
        raise malformed(f"{complaint}, none of them negative")
    return (default,) * (2 - len(numbers)) + tuple(numbers)
