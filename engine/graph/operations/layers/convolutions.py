"""Convolutions: in integers if both operands are 8-bit, or else in float32."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.product_parts import (
    check_channels,
    difference,
    has_unit,
    lift_dead_channels,
    output_stage,
    raw,
    seen_as,
)
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View, bare
from gemmserve.engine.ops import conv


@dataclass(frozen=True)
class Conv(Operation):
    """x, weights, [bias]."""

    any_rounding = True

    window: WindowSpec
    groups: int = 1

    def lower(self, node: NodeContext) -> View:
        image, weights = node.operand(0), node.operand(1)
        if not (image.is_bytes() and weights.is_bytes(axis=0) and has_unit(node, image, weights)):
            image, weights = image.floats(node.builder), weights.floats(node.builder)
        bias = node.operand(2) if node.has(2) else None
        return self._convolve(node, image, weights, output_stage(node, image, weights, bias))

    def _convolve(
        self, node: NodeContext, image: View, weights: View, stage: dict[str, Any]
    ) -> View:
        window, size = self.window, self.window.plane(weights)
        if weights.rank != image.rank or window.size not in ((), size):
            raise malformed(
                f"weights of shape {list(weights.shape)} do not fit its input and window"
            )
        source, kernel = (window.as_image(node.builder, one) for one in (image, weights))
        sliding = window.sliding(image, size)
        check_channels(weights.shape[0])
        fields = {
            "input": source,
            "weights": lift_dead_channels(source, kernel, stage.get("output")),
            "layout": "NHWC",
            "weights_layout": "OHWI",
            "groups": self.groups,
            "strides": sliding.strides,
            "dilations": sliding.dilations,
            "pads": sliding.pads,
        }
        node.mixes_rows |= node.varies(1) or node.varies(2)
        output = conv.Conv.parse(fields | stage).lower(node.builder).results["output"]
        return window.from_image(output, image.rank, seen_as(output))


@dataclass(frozen=True)
class IntegerConv(Conv):
    """x and weights in 8 bits, and the [zero point] of each. It gives the sums, in int32."""

    def lower(self, node: NodeContext) -> View:
        builder, window = node.builder, self.window
        image, weights = raw(node, 0, -1 if window.channels_last else 1), raw(node, 1, axis=0)
        if not node.is_known(3):
            raise unsupported("its weights' zero point must be a constant")
        if node.is_known(2):
            return self._convolve(node, image, weights, {})
        if (zero_point := node.operand(2).value).info.size > 1:
            raise malformed("its input takes one zero point")
        # With the zero point in the padding too, it adds the same to every pixel's sums.
        pixels = window.as_image(builder, image).buffer
        sliding = window.sliding(image, window.plane(weights))
        assert sliding.pads != "same"
        for axis in (1, 2):
            pads = (sliding.pads[axis - 1], sliding.pads[axis + 1])
            shapes = ((*pixels.shape[:axis], n, *pixels.shape[axis + 1 :]) for n in pads)
            before, after = (
                [builder.broadcast(zero_point.buffer.reshape(), shape)] if shape[axis] else []
                for shape in shapes
            )
            pixels = builder.concat([*before, pixels, *after], axis)
        patch = builder.broadcast(zero_point.buffer.reshape(), (1, *sliding.reach, pixels.shape[3]))
        unpadded = replace(self, window=replace(window, pads=()))
        views = (window.from_image(bare(one), image.rank, one.dtype) for one in (pixels, patch))
        sums, excess = (unpadded._convolve(node, view, weights, {}) for view in views)
        node.mixes_rows = True
        return difference(node, sums, excess)
