"""Image layouts, and the geometry of a window that slides over an image."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, WithJsonSchema

from gemmserve.engine.compile.operator import Accepts, cased
from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.tensor import is_whole
from gemmserve.kernels.steps import Pair, Window

Layout = Annotated[Literal["NCHW", "NHWC"], cased(str.upper)]
Padding = tuple[int, int, int, int] | Literal["same"]

_LARGEST = 65535


def axis_order(source: str, destination: str) -> list[int]:
    """The transposition from one layout, such as `OIHW`, to another."""
    return [source.index(letter) for letter in destination]


def _numbers(value: Any, least: int, lengths: tuple[int, ...], forms: str) -> tuple[int, ...]:
    numbers = list(value) if isinstance(value, list | tuple) else [value]
    if len(numbers) not in lengths or not all(is_whole(number) for number in numbers):
        raise ValueError(f"must be {forms}")
    if not all(least <= number <= _LARGEST for number in numbers):
        raise ValueError(f"must be from {least} to {_LARGEST}")
    return tuple(numbers) * (lengths[-1] // len(numbers))


def _parse_pair(value: Any) -> tuple[int, ...]:
    return _numbers(value, 1, (1, 2), "a whole number or [height, width]")


def _parse_padding(value: Any) -> object:
    if isinstance(value, str) and (word := value.strip().lower()) in ("same", "valid"):
        return word if word == "same" else (0, 0, 0, 0)
    forms = "a whole number, [height, width], [top, left, bottom, right], same or valid"
    return _numbers(value, 0, (1, 2, 4), forms)


_NUMBERS = [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]
PairField = Annotated[
    Pair,
    PlainValidator(_parse_pair),
    Accepts("int | Sequence[int]"),
    WithJsonSchema({"anyOf": _NUMBERS}),
]
PaddingField = Annotated[
    Padding,
    PlainValidator(_parse_padding),
    Accepts("int | Sequence[int] | str"),
    WithJsonSchema({"anyOf": [*_NUMBERS, {"enum": ["same", "valid"]}]}),
]


def slide(
    image: Pair, size: Pair, strides: Pair, dilations: Pair, pads: Padding, field: str
) -> tuple[Window, Pair]:
    """The window, and the height and width of its result. `field` is blamed if nothing fits."""
    before, result = [], []
    for axis, extent in enumerate(("high", "wide")):
        length, stride = image[axis], strides[axis]
        reach = dilations[axis] * (size[axis] - 1) + 1
        if pads == "same":
            total = max(0, (length - 1) // stride * stride + reach - length)
            before.append(total // 2)
        else:
            total = pads[axis] + pads[axis + 2]
            before.append(pads[axis])
        if reach > length + total:
            raise invalid(
                field,
                f"is {length + total} {extent} with its padding, but the window spans {reach}; "
                "add pads, or check the layouts",
            )
        result.append((length + total - reach) // stride + 1)
    return Window(size, strides, dilations, (before[0], before[1])), (result[0], result[1])
