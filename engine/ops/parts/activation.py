"""Activations: a clamp that narrows the output stage's, or a curve."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator, WithJsonSchema

from gemmserve.engine.compile.operator import Accepts
from gemmserve.engine.errors import invalid, shorten, suggest, unknown_field
from gemmserve.engine.ops.parts import exponentials
from gemmserve.engine.ops.parts.rescale import round_away, saturated
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array, DType
from gemmserve.kernels.steps import Curve, Levels


@dataclass(frozen=True)
class Activation:
    low: float = -math.inf
    high: float = math.inf
    curve: Curve = Curve.IDENTITY
    slope: float = 0.0

    @property
    def is_rising(self) -> bool:
        """Whether a greater input never gives a smaller result."""
        return self.curve != Curve.HARD_SWISH and self.slope >= 0

    @property
    def has_real_bounds(self) -> bool:
        """Whether it takes a scale to tell where integers are clamped."""
        return bool({self.low, self.high} - {-math.inf, 0.0, math.inf})

    def levels(self, dtype: DType, scale: Array, zero_point: Array) -> Levels:
        """The clamp in the units of a quantized result, with an entry for each channel."""
        scale, zero_point = np.broadcast_arrays(scale, zero_point)

        def level(bound: float) -> Array:
            with np.errstate(over="ignore", under="ignore"):
                steps = round_away(np.float32(bound) / scale.astype(FLOAT32))
            return saturated(steps + zero_point, dtype).astype(INT32)

        return Levels(
            zero_point=zero_point.astype(INT32), low=level(self.low), high=level(self.high)
        )

    def table(self, source: TensorInfo, target: TensorInfo) -> Array:
        """The curve's result for each bit pattern of `source`, in float64 with ties to even."""
        assert source.scale is not None and target.scale is not None
        centred = bit_patterns(source.dtype).astype(np.float64) - source.zero_point
        with np.errstate(over="ignore", under="ignore"):
            steps = np.rint(self._evaluate(centred * float(source.scale)) / float(target.scale))
        return saturated(steps + target.zero_point, target.dtype)

    def _evaluate(self, x: Array) -> Array:
        match self.curve:
            case Curve.SIGMOID:
                x = 1 / (1 + exponentials.exp(-x))
            case Curve.TANH:
                x = exponentials.tanh(x)
            case Curve.HARD_SWISH:
                x = x * np.clip(x + 3, 0, 6) / 6
            case Curve.LEAKY_RELU:
                x = np.where(x < 0, x * self.slope, x)
        return x


NONE = Activation()
_NAMED = {
    "none": NONE,
    "relu": Activation(low=0.0),
    "relu6": Activation(low=0.0, high=6.0),
    "sigmoid": Activation(curve=Curve.SIGMOID),
    "tanh": Activation(curve=Curve.TANH),
    "hard_swish": Activation(curve=Curve.HARD_SWISH),
}
_KEYS = ("min", "max", "leaky_relu")


def bit_patterns(dtype: DType) -> Array:
    """Every value of an 8-bit or 16-bit type, in the order in which it indexes a table."""
    return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def as_float32(value: object, field: str) -> float:
    """A request's number, rounded as the kernels will see it."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise invalid(field, "must be a number")
    if not abs(value) <= float(np.finfo(FLOAT32).max):
        raise invalid(field, "must be finite in float32")
    return float(np.float32(value))


def _parse(value: Any) -> Activation:
    if isinstance(value, Activation):
        return value
    if isinstance(value, str):
        name = value.strip().lower()
        if name == "leaky_relu":
            raise invalid("activation", 'needs a slope: send {"leaky_relu": 0.01}')
        if name not in _NAMED:
            raise invalid("activation", f"is {shorten(value, 24)!r}; {suggest(name, _NAMED)}")
        return _NAMED[name]
    if not isinstance(value, dict):
        raise invalid("activation", 'must be a name, {"min": …, "max": …} or {"leaky_relu": slope}')
    numbers = {}
    for key, number in lower_keys(value).items():
        if key not in _KEYS:
            raise unknown_field(f"activation.{key}", _KEYS)
        if number != {"min": -math.inf, "max": math.inf}.get(key):
            numbers[key] = as_float32(number, f"activation.{key}")
    if "leaky_relu" in numbers:
        if len(numbers) > 1:
            raise invalid("activation", "takes leaky_relu, or min and max, but not both")
        return Activation(curve=Curve.LEAKY_RELU, slope=numbers["leaky_relu"])
    clamp = Activation(numbers.get("min", -math.inf), numbers.get("max", math.inf))
    if clamp.low > clamp.high:
        raise invalid("activation.min", "is above activation.max")
    return clamp


_BOUND = {"type": ["number", "null"]}
ActivationField = Annotated[
    Activation,
    PlainValidator(_parse),
    Accepts("str | Mapping[str, float | None]"),
    WithJsonSchema(
        {
            "anyOf": [
                {"enum": list(_NAMED)},
                {"type": "object", "properties": {"min": _BOUND, "max": _BOUND}},
                {"type": "object", "properties": {"leaky_relu": {"type": "number"}}},
            ]
        }
    ),
]
