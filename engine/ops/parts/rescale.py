"""The multipliers of the four rounding rules of docs/arithmetic.md: derived, or as given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.quantization import is_normal
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.stage import Rescale, Rule, type_range
from gemmserve.kernels.steps import Step, leaves

Rounding = Literal["double_f32", "double", "single", "float"]

_RULES = {
    "double_f32": (Rule.DOUBLE, np.float32),
    "double": (Rule.DOUBLE, np.float64),
    "single": (Rule.SINGLE, np.float64),
    "float": (Rule.FLOAT, np.float32),
}


class RescaledInfo(TensorInfo):
    """A result's description, with the multipliers and right shifts that its sums go through."""

    __slots__ = ("multiplier", "shift")

    def __init__(
        self, info: TensorInfo, multiplier: int | list[int], shift: int | list[int]
    ) -> None:
        super().__init__(info.shape, info.dtype, info.scale, info.zero_point, info.axis)
        self.multiplier, self.shift = multiplier, shift


def with_multipliers(info: TensorInfo, steps: Sequence[Step]) -> TensorInfo:
    """The result of these steps, with their multipliers if they rescale once, in fixed point."""
    found: list[Rescale] = list(leaves(tuple(steps), Rescale))
    if len(found) != 1 or found[0].rule == Rule.FLOAT:
        return info
    pairs = np.stack([found[0].multiplier, -found[0].exponent])
    alike = (pairs == pairs[:, :1]).all()
    return RescaledInfo(info, *(pairs[:, 0] if alike else pairs).tolist())


def given_rescale(rounding: Rounding, multiplier: Array, shift: Array, channels: int) -> Rescale:
    """One for each channel. Unlike those of a step, it may have multipliers under 2^30."""
    if rounding == "float":
        raise invalid("rounding", "is float, which has no integer multiplier; use double or single")
    for field, values in ("multiplier", multiplier), ("shift", shift):
        if values.size not in (1, channels):
            raise invalid(field, f"has {values.size} entries; send one, or {channels}")
    multiplier, exponent = (np.broadcast_to(one, channels) for one in (multiplier, -shift))
    if rounding == "single":  # one rounding, so a short multiplier can be moved up
        return Rescale(Rule.SINGLE, *split_multiplier(np.ldexp(multiplier / 2**31, exponent)))
    return Rescale(Rule.DOUBLE, multiplier.astype(INT32), exponent.astype(INT32))


def is_normalized(rescale: Rescale) -> bool:
    """Whether a step can take it."""
    return bool(np.all((rescale.multiplier >= 2**30) | (rescale.multiplier == 0)))


def derive_rescale(
    rounding: Rounding, a: ArrayLike, b: ArrayLike, output: ArrayLike, field: str = "output.scale"
) -> Rescale:
    """For the multiplier `a·b / output`, from float32 scales that broadcast to one flat list."""
    rule, precision = _RULES[rounding]
    a, b, output = (np.asarray(scale, FLOAT32).astype(precision) for scale in (a, b, output))
    with np.errstate(over="ignore", under="ignore"):
        multiplier = np.atleast_1d(a * b / output)
    if not is_normal(multiplier) or multiplier.max() >= 2**30:
        raise invalid(
            field, "is out of proportion: the input scales over it must be from 1.2e-38 to 2^30"
        )
    if rule == Rule.FLOAT:
        return Rescale(rule, multiplier, np.zeros(multiplier.shape, INT32))
    return Rescale(rule, *split_multiplier(multiplier))


def split_multiplier(multiplier: Array) -> tuple[Array, Array]:
    """`m` and `e` such that the multiplier is nearest to `m·2^(e − 31)`, with `m` of 31 bits."""
    fraction, exponent = np.frexp(multiplier.astype(np.float64))
    mantissa = round_away(fraction * 2.0**31).astype(np.int64)
    carried = mantissa == 2**31
    mantissa, exponent = mantissa >> carried, exponent + carried
    kept = exponent >= -31
    return (mantissa * kept).astype(INT32), (exponent * kept).astype(INT32)


def round_away(values: ArrayLike) -> Array:
    """To the nearest whole float64, ties away from zero. Infinities stay."""
    fraction, whole = np.modf(np.asarray(values, np.float64))
    rounded: Array = whole + np.trunc(2 * fraction)
    return rounded


def saturated(values: Array, dtype: DType) -> Array:
    levels: Array = np.clip(values, *type_range(dtype))
    return levels.astype(dtype)
