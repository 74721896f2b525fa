"""The random parts that cases are made of.

GEMMSERVE_TEST_SCALE multiplies the number of cases in each family: 0.1 suits an emulator, and 10 a
fast machine. Above 1 it also gives the large families more rows.
"""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import QuantizedSum, Rule, type_range
from gemmserve.kernels.steps import Window

SCALE = float(os.environ.get("GEMMSERVE_TEST_SCALE", "1"))
BYTES = (UINT8, INT8)
INTEGERS = (*BYTES, INT16, INT32)
TYPES = (*INTEGERS, FLOAT32)
TILE_EDGES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
ODD_NAN = -math.nan  # not the canonical one
SPECIAL_FLOATS = (0.0, -0.0, math.inf, -math.inf, ODD_NAN, 3.4e38, -3.4e38, 1.2e-38, 1e-42, -1e-45)


@dataclass
class Case:
    name: str
    program: Program
    inputs: list


@dataclass
class Family:
    build: Callable  # from a Draw to a step or a list of steps
    count: int

    @property
    def name(self):
        return self.build.__name__

    def case(self, index):
        draw = Draw(self.name, index)
        return draw.case(f"{self.name} {index}", self.build(draw))

    def cases(self):
        return [self.case(index) for index in range(math.ceil(self.count * SCALE))]


FAMILIES = {}


def family(count):
    """Registers a builder of cases. Slow ones have a name that ends in `_large`."""

    def register(build):
        FAMILIES[build.__name__] = Family(build, count)
        return build

    return register


class Draw:
    """A random source that remembers the inputs it has made."""

    def __init__(self, name, index):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), index])
        self.index = index  # within its family
        self.inputs = {}
        self.exposed = []  # intermediates that are outputs too

    def case(self, name, steps):
        """The program's outputs are whatever no step reads."""
        steps = tuple(steps) if isinstance(steps, list) else (steps,)
        read = {buffer.memory for step in steps for buffer in step.reads}
        unread = [buffer for step in steps for buffer in step.writes if buffer.memory not in read]
        program = Program(tuple(self.inputs), (*unread, *self.exposed), steps)
        return Case(name, program, list(self.inputs.values()))

    # Choices

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def length(self, limit):
        """From 1 to `limit`, and often at or beside a likely tile or vector size."""
        edge = self.pick(2, *(edge for edge in TILE_EDGES if edge <= limit))
        beside = min(limit, edge + self.between(-1, 1))
        return self.pick(beside, beside, self.between(1, limit), self.between(1, min(limit, 4)))

    def many(self, low, high):
        """A large family's number of rows."""
        return self.between(low, int(high * min(max(SCALE, 1), 8)))

    def real(self, low, high, shape=None):
        """Float32 values spread evenly over the octaves from `low` to `high`."""
        values = np.float32(np.exp(self.rng.uniform(math.log(low), math.log(high), shape)))
        return float(values) if shape is None else values

    # Buffers

    def input(self, array):
        buffer = Buffer(array.dtype, array.shape)
        self.inputs[buffer] = array
        return buffer

    def operand(self, array, constant=0.1):
        """A constant with the given probability, and otherwise an input."""
        return Constant.of(array) if self.chance(constant) else self.input(array)

    def parameter(self, array):
        return self.operand(array, constant=0.6)

    # Contents

    def integers(self, dtype, shape, style=None):
        low, high = type_range(dtype)
        match style or self.pick("uniform", "uniform", "gaussian", "extreme", "pinned"):
            case "uniform":
                values = self.rng.integers(low, high + 1, shape)
            case "gaussian":  # as trained weights are
                spread = (high - low) / self.pick(8, 12, 30)
                values = self.rng.normal((low + high + 1) / 2, spread, shape).round()
            case "extreme":
                values = self.rng.choice([low, high], shape)
            case "pinned":  # nearly all at one end, where partial sums are largest
                others = self.rng.integers(low, high + 1, shape)
                values = np.where(self.rng.random(shape) < 0.98, self.pick(low, high), others)
        return np.clip(values, low, high).astype(dtype)

    def floats(self, shape, spread=1.0):
        return self.rng.standard_normal(shape, np.float32) * np.float32(spread)

    def sprinkle(self, array, values=SPECIAL_FLOATS, share=0.05):
        chosen = self.rng.random(array.shape) < share
        array[chosen] = self.rng.choice(values, chosen.sum())
        return array

    def values(self, dtype, shape):
        """Anything that the type can hold."""
        if dtype != FLOAT32:
            return self.integers(dtype, shape)
        return self.sprinkle(self.floats(shape), share=self.pick(0, 0.05, 0.5))

    def table(self, dtype):
        return self.integers(dtype, 1 << 8 * dtype.itemsize, "uniform")

    # Quantization

    def zero_point(self, dtype):
        low, high = type_range(INT16 if dtype == INT32 else dtype)
        return self.pick(0, (low + high + 1) // 2, self.between(low, high), self.pick(low, high))

    def limits(self, dtype):
        low, high = type_range(dtype)
        if self.chance(0.7):
            return low, high
        third = (high - low) // 3
        return self.between(low, low + third), self.between(high - third, high)

    def float_limits(self):
        return self.pick((-math.inf, math.inf), (-math.inf, math.inf), (0.0, math.inf), (-1.5, 6.0))

    def multipliers(self, count, near):
        """Mostly about `near`; also powers of two, which make ties, and the whole legal range."""
        reals = np.float64(self.real(0.5, 2, count)) * near
        match self.pick("near", "near", "same", "power", "any"):
            case "same":
                reals[:] = reals[0]
            case "power":
                reals = 2 ** np.log2(reals).round()
            case "any":
                reals = np.where(
                    self.rng.random(count) < 0.5, reals, self.real(2**-34, 2**30, count)
                )
        return np.minimum(reals, 2.0**30 - 64)

    def rescale(self, count, near, rule=None):
        reals = self.multipliers(count, near)
        reals = np.float32(reals) if self.chance() else reals  # as under `double_f32`, or not
        return rescale_by(self.pick(*Rule) if rule is None else rule, reals)

    def beside_ties(self, multipliers, dtype, shape):
        """int32 values that the multipliers take as near as can be to a half within the type."""
        reach = min(type_range(dtype)[1] // 2, 1 << 20)
        halves = self.rng.integers(-reach, reach, shape) + 0.5
        return np.clip(np.rint(halves / multipliers), -(2**31) + 2, 2**31 - 3).astype(INT32)

    def bias(self, count, spread):
        """Some of them saturate."""
        values = np.clip(self.rng.normal(0, spread, count), -(2**30), 2**30).astype(INT32)
        ends = (-(2**31), 2**31 - 1, -2_147_268_881, 2**31 - 1000)
        return self.sprinkle(values, ends, share=self.pick(0, 0, 0.3))

    def quantized_sum(self, a_type, b_type, dtype):
        ratios = self.pick(self.real(0.2, 1.2, 2), np.float32([0.5, 0.25]), self.real(1e-3, 1e8, 2))
        a_middle, b_middle, middle = (sum(type_range(t)) / 2 for t in (a_type, b_type, dtype))
        offset = np.float32(round(middle) - ratios @ np.round([a_middle, b_middle]))
        return QuantizedSum(*ratios.tolist(), float(offset), *self.limits(dtype))

    def window(self, height, width, size=None, strides=None, dilations=None):
        """A window that fits the padded plane, and the plane that it yields."""
        size = size or self.pick((1, 1), (3, 3), (3, 3), (self.between(1, 7), self.between(1, 7)))
        strides = strides or self.pick((1, 1), (2, 2), (self.between(1, 3), self.between(1, 3)))
        dilations = dilations or self.pick(*[(1, 1)] * 3, (self.between(1, 3), self.between(1, 3)))
        style = self.pick("same", "same", "valid", "uneven")
        padding, plane = [], []
        for length, taps, stride, step in zip(
            (height, width), size, strides, dilations, strict=True
        ):
            extent = (taps - 1) * step + 1
            uneven = self.between(0, extent), self.between(0, extent)
            before, after = {"same": [extent // 2] * 2, "valid": (0, 0), "uneven": uneven}[style]
            padding.append(before)
            plane.append(max(length + before + after - extent, 0) // stride + 1)
        return Window(size, strides, dilations, tuple(padding)), tuple(plane)
