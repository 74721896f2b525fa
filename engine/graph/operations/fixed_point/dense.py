"""A fully connected layer of 8-bit values, whose sums are rescaled in float64.

No device needs float64 for that. The result rises with the sum, so the sums at which it steps up
say all there is to say, and the host works those out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.terms import Term, maximum, minimum, to_float, to_int, where
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization
from gemmserve.engine.graph.operations.shared.along_axes import looked_up
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops import gemm
from gemmserve.engine.ops.parts.rescale import round_away, split_multiplier
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT32, Array
from gemmserve.kernels.reference.fixed_point import up
from gemmserve.kernels.stage import type_range

_LARGEST = 2**31 - 1
_BYTES_PER_SCALE = 4 << 10  # of its thresholds, and for the work
_SCALES_AT_ONCE = 2048


@dataclass(frozen=True)
class FixedDense(Operation):
    """x [..., K], weights [N, K], their scale or N scales, [an int32 bias].

    A sum becomes `round(sum·M)`, with the multiplier and that product in float64.
    """

    source: Quantization
    result: Quantization
    weight_zero_point: int = 0

    def lower(self, node: NodeContext) -> View:
        builder, scales = node.builder, node.constant(2, "scales")
        x, weights = self.source.operand(node, 0), node.operand(1)
        assert scales is not None
        if x.rank < 2 or weights.rank != 2 or scales.shape not in ((1,), weights.shape[:1]):
            raise malformed("it needs rows, a matrix of weights, and one scale or one for each row")
        node.mixes_rows |= node.varies(1) or node.varies(3)
        reals = self.source.scale * scales.astype(np.float64) / self.result.scale
        if not np.all((reals >= 0) & (reals < 2**30)):
            raise malformed("its scales are out of proportion: a multiplier must be under 2^30")
        node.budget.spend(reals.size * _BYTES_PER_SCALE)
        raw = TensorInfo(weights.shape, weights.dtype, zero_point=self.weight_zero_point)
        fields: dict[str, Any] = {
            "a": x.arranged(builder).value,
            "b": weights.described(raw).arranged(builder).value,
            "bias": node.operand(3).value if node.has(3) else None,
            "transpose_b": True,
        }
        shape, starts = (*x.shape[:-1], weights.shape[0]), range(0, len(reals), _SCALES_AT_ONCE)
        edges = np.concatenate([_edges(reals[start : start + _SCALES_AT_ONCE]) for start in starts])
        # Among very many channels, some would fail.
        if tuned := self._same_in_fixed_point(reals, edges) if len(starts) == 1 else None:
            fields |= {"multiplier": tuned[0], "shift": -tuned[1], "rounding": "single"}
            fields["output"] = self.result.of(shape)
        output = gemm.Gemm.parse(fields).lower(builder).results["output"]
        return View.of(output if tuned else self._by_edges(node, output, reals, edges))

    def _same_in_fixed_point(self, reals: Array, edges: Array) -> tuple[Array, Array] | None:
        """Multipliers and exponents for the product's own kernel, if they step at the same sums."""
        low, high = (end - self.result.zero_point for end in type_range(self.result.dtype))
        below = np.concatenate([edges[:, :high], -1 - edges[:, :-low]], axis=1, dtype=np.int64)
        sums = np.concatenate([below, np.minimum(below + 1, _LARGEST)], axis=1)
        wanted = np.clip(round_away(sums * reals[:, None]), low, high)
        nearest, exponent = split_multiplier(reals)
        multiplier, wrong = nearest.copy(), np.arange(len(reals))
        for nudge in (0, 1, -1):
            moved = np.clip(nearest[wrong].astype(np.int64) + nudge, 2**30, _LARGEST)
            multiplier[wrong] = moved * (nearest[wrong] > 0)
            got = up(sums[wrong] * multiplier[wrong, None], 31 - exponent[wrong, None])
            wrong = wrong[(np.clip(got, low, high) != wanted[wrong]).any(axis=1)]
        return None if wrong.size else (multiplier, exponent)

    def _by_edges(self, node: NodeContext, sums: Value, reals: Array, edges: Array) -> Value:
        """Float32 guesses each result, or the one before it. One threshold then decides."""
        builder, x = node.builder, Term.of(sums.buffer)
        size = abs(maximum(x, -_LARGEST))
        guess = minimum(to_int(to_float(size) * Term.of(reals.astype(FLOAT32))), 255)
        places = builder.compute(guess + Term.of(np.arange(len(reals)) * 256), INT32, sums.shape)
        steps = (Term.of(places) & 255) + (size > Term.of(looked_up(builder, edges, places)))
        return self.result.compute(node, where(x < 0, -steps, steps), sums.shape)


def _edges(reals: Array) -> Array:
    """For each multiplier and each result from 0 to 255, the largest sum that gives no more."""
    ties, factor = np.arange(256) + 0.5, reals[:, None]
    with np.errstate(divide="ignore", over="ignore"):
        edges = np.floor(np.minimum(ties / factor, _LARGEST))
    edges += (edges + 1) * factor < ties
    edges -= edges * factor >= ties
    return np.asarray(np.minimum(edges, _LARGEST), INT32)
