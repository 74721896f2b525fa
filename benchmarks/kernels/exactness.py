"""Whether a contender's output is right."""

from __future__ import annotations

import numpy as np

from benchmarks.harness.problems import INPUT_SCALE, Problem, multiply
from benchmarks.kernels import ours
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.reference.fixed_point import derive_rescale, rescale

RULES = ("float", "double_f32", "double", "single")  # the peers' own comes first


class Judge:
    """Gives the share of a problem's outputs that a contender gets wrong."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._expected = _requantize(problem, "float") if problem.quantized else problem.sums
        # Peers round in their own ways, so only more than one step shows a wrong sum.
        self._slack: Array | int = 1 if problem.quantized else _float_bound(problem)

    def of_ours(self, output: Array, rule: str) -> float:
        if self._problem.quantized:
            return _share_beyond(output, _requantize(self._problem, rule), 0)
        # The reference's exact fma would take minutes, so the portable kernels stand in for it.
        with ours.contender(self._problem, 1, "portable", rule) as portable:
            return max(self.of_peer(output), _share_beyond(output, portable.output(), 0))

    def of_peer(self, output: Array) -> float:
        return _share_beyond(output, self._expected, self._slack)


def _share_beyond(output: Array, expected: Array, slack: Array | int) -> float:
    error = np.abs(output.astype(np.float64).reshape(expected.shape) - expected)
    return float(np.mean(~(error <= slack)))  # written so that NaN is wrong


def _float_bound(problem: Problem) -> Array:
    magnitudes = multiply(problem.shape, np.abs(problem.input), np.abs(problem.weights))
    if problem.bias is not None:
        magnitudes = magnitudes + np.abs(problem.bias)
    return (problem.shape.depth + 4) * 2.0**-23 * magnitudes


def _requantize(problem: Problem, rounding: str) -> Array:
    by = derive_rescale(rounding, INPUT_SCALE, problem.weight_scale, problem.output_scale)
    return np.asarray(np.clip(rescale(problem.sums, by) + problem.offsets.output, 0, 255))
