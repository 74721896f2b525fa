"""Measures the candidate tiles of a device, and picks the few that serve it best together."""

from __future__ import annotations

import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemmserve.kernels.backend import DeviceFaultError
from gemmserve.kernels.buffers import FLOAT32, INT8, Array, Buffer, DType
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.discovery import DeviceInfo
from gemmserve.kernels.opencl.source.modules import tiled_module
from gemmserve.kernels.opencl.source.records import CHUNK
from gemmserve.kernels.opencl.source.tiles import ProductShape, Tile, Tuning
from gemmserve.kernels.opencl.tuning import choices
from gemmserve.kernels.opencl.tuning.selftest import check_tile, open_tested, with_one_tile
from gemmserve.kernels.opencl.tuning.stopwatch import Stopwatch, zeros
from gemmserve.kernels.stage import FloatStage, IntegerStage, OutputStage, Rescale, Rule
from gemmserve.kernels.steps import Conv, Window

_log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # what it is doing; how much is done, and of how much

_LONGEST_SECONDS = 0.004  # a device that takes longer over a shape is spared the larger ones
_MOST_SECONDS_EACH = 0.001  # of repeats of a quick one
_REPEATS, _ROUNDS = 6, 3
_WORTH_A_TILE = 0.005  # of gain in mean time; each lengthens a server's first start


class _Shape(NamedTuple):
    """A convolution. With a window of 1 that is a GEMM, whose rows are its pixels."""

    images: int
    side: int
    channels: int
    window: int
    filters: int

    def product(self, dtype: DType) -> ProductShape:
        depth = self.window**2 * self.channels * dtype.itemsize // CHUNK
        return ProductShape(1, self.images * self.side**2, self.filters, depth, self.window > 1)

    def step(self, dtype: DType) -> Conv:
        stage: OutputStage = FloatStage()
        if dtype != FLOAT32:
            scales, exponents = np.ones(self.filters, FLOAT32), np.zeros(self.filters, np.int32)
            stage = IntegerStage(rescale=Rescale(Rule.FLOAT, scales, exponents), low=-128, high=127)
        plane, size = (self.images, self.side, self.side), self.window
        return Conv(
            input=zeros(dtype, *plane, self.channels),
            weights=zeros(dtype, self.filters, size, size, self.channels),
            window=Window((size, size), padding=(size // 2, size // 2)),
            stage=stage,
            output=Buffer(dtype, (*plane, self.filters)),
        )


def _shapes() -> Iterator[_Shape]:
    for size in (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096):
        yield _Shape(size, 1, size, 1, size)
    for rows, (depth, columns) in itertools.product((32, 128, 1000), ((768, 3072), (4096, 4096))):
        yield _Shape(rows, 1, depth, 1, columns)
    yield _Shape(4096, 1, 8192, 1, 8192)
    for images, level in itertools.product((1, 64), range(4)):  # the layers of a ResNet
        side, width = 56 >> level, 64 << level
        yield _Shape(images, side, 4 * width, 1, width)
        yield _Shape(images, side, width, 3, width)
        yield _Shape(images, side, width, 1, 4 * width)


SHAPES = sorted(_shapes(), key=lambda shape: math.prod(shape.product(INT8)[:4]))


class Outcome(NamedTuple):
    choice: choices.Choice
    speedups: dict[str, float]  # by type: over the default tiles, as a geometric mean of shapes


def tune(info: DeviceInfo, working: Tuning, progress: Progress) -> Outcome:
    """`working` is what the device has been opened with. Its path and work-groups are kept."""
    path = working.path
    default = next(t for t in choices.default_tunings(info, path) if t.group == working.group)
    context = open_tested(info, default)
    pairs = [(dtype, tile) for dtype in (INT8, FLOAT32) for tile in choices.candidates(path, dtype)]
    done, total = itertools.count(), 2 * len(pairs)
    modules = [tiled_module(context.tuning, dtype, tile) for dtype, tile in pairs]
    progress("Compiling", 0, total)
    for _ in context.try_building(modules):
        progress("Compiling", next(done), total)

    stopwatch, outcome = Stopwatch(context), Outcome({}, {})
    for dtype in (INT8, FLOAT32):
        defaults = _time_defaults(stopwatch, dtype)
        times = {}
        for tile in choices.candidates(path, dtype):
            progress(f"Timing {dtype} {tile.rows}×{tile.columns}", next(done), total)
            if _works(context, dtype, tile):
                narrowed = with_one_tile(context, tile)
                times[tile] = [
                    _time(stopwatch, narrowed, dtype, *pair) for pair in defaults.items()
                ]
        shapes = [shape.product(dtype) for shape in defaults]
        chosen, achieved = choose(times, shapes, context.tuning.compute_units)
        outcome.choice[dtype.name] = {tile.name: list(tile.costs) for tile in chosen}
        outcome.speedups[dtype.name] = _mean(np.array(list(defaults.values())) / achieved)
    progress("Done", total, total)
    return outcome


def save(info: DeviceInfo, path: str, choice: choices.Choice) -> Path:
    file = choices.saved_file(info, path)
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(".new")
    unfinished.write_text(json.dumps(choice) + "\n", encoding="utf-8")
    return unfinished.replace(file)


def choose(
    times: dict[Tile, list[float]], shapes: Sequence[ProductShape], units: int
) -> tuple[list[Tile], Array]:
    """Tiles with their costs, and the microseconds of the one that those pick for each shape."""
    measured = np.array(list(times.values()))
    fitted = [_fit(tile, shapes, units, row) for tile, row in zip(times, measured, strict=True)]
    predicted = np.array([[tile.microseconds(e, units) for e in shapes] for tile in fitted])

    def achieved(subset: Sequence[int]) -> Array:
        picks = np.array(subset)[predicted[list(subset)].argmin(axis=0)]
        return np.asarray(measured[picks, np.arange(len(picks))])

    def burden(subset: Sequence[int]) -> float:
        """Squares make one shape that is much slower weigh more than many that are a little."""
        excess = achieved(subset) / measured.min(axis=0) - 1
        return float(np.square(excess).mean() ** 0.5) + _WORTH_A_TILE * len(subset)

    indices = range(len(fitted))
    subsets = (s for size in indices for s in itertools.combinations(indices, size + 1))
    best = min(subsets, key=burden)
    return [fitted[index] for index in best], achieved(best)


def _fit(tile: Tile, shapes: Sequence[ProductShape], units: int, times: Array) -> Tile:
    """With the costs, none negative, that have the least relative error."""
    scaled = np.array([tile.workload(shape, units) for shape in shapes]) / times[:, None]
    masks = map(np.array, itertools.product((0, 1), repeat=scaled.shape[1]))
    fits = (np.linalg.lstsq(scaled * m, np.ones(len(times)))[0].clip(0) * m for m in masks)
    costs = min(fits, key=lambda costs: np.square(scaled @ costs - 1).sum())
    return replace(tile, costs=tuple(float(f"{cost:.3g}") for cost in costs))


def _works(context: Context, dtype: DType, tile: Tile) -> bool:
    try:
        if not context.has(tiled_module(context.tuning, dtype, tile)):
            raise DeviceFaultError("the device cannot run it")
        check_tile(context, dtype, tile)
    except DeviceFaultError as error:
        _log.warning("The %s tile %s is left out: %s", dtype, tile.name, error)
        return False
    return True


def _time_defaults(stopwatch: Stopwatch, dtype: DType) -> dict[_Shape, float]:
    """The shapes that suit the device's speed, with their microseconds."""
    times = {}
    for shape in SHAPES:
        seconds = stopwatch.seconds(stopwatch.compile([shape.step(dtype)]), rounds=1)
        times[shape] = _time(stopwatch, None, dtype, shape, seconds * 1e6)
        if seconds > _LONGEST_SECONDS:
            break
    return times


def _time(
    stopwatch: Stopwatch, context: Context | None, dtype: DType, shape: _Shape, expected: float
) -> float:
    repeats = _REPEATS if expected * _REPEATS < _MOST_SECONDS_EACH * 1e6 else 1
    executable = stopwatch.compile([shape.step(dtype) for _ in range(repeats)], context)
    return stopwatch.seconds(executable, _ROUNDS) / repeats * 1e6


def _mean(ratios: Array) -> float:
    return float(np.exp(np.log(ratios).mean()))
