"""`conv`: two-dimensional convolution in float32 or 8 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.operator import Lowered, Operand, cased
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.ops.parts import product
from gemmserve.engine.ops.parts.bias import typed_bias
from gemmserve.engine.ops.parts.output import StagedOperator
from gemmserve.engine.ops.parts.window import Layout, PaddingField, PairField, axis_order, slide
from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer, Shape
from gemmserve.kernels.stage import OutputStage

_FIELDS = ("input", "weights")
# Each thread of kernels/cpu/products/depthwise.cpp keeps the lines under the window of at most this
# many outputs, at up to this many bytes a pixel however few the channels are.
_DEPTHWISE_WIDTH, _DEPTHWISE_PIXEL = 128, 256
_USUAL_WEIGHTS = {"NCHW": "OIHW", "NHWC": "OHWI"}
_WEIGHTS_HOMES = {
    "OHWI": "LiteRT",
    "OIHW": "PyTorch",
    "HWIO": "Keras",
    "IHWO": "LiteRT's depthwise",
}


class Conv(StagedOperator):
    """Convolution with strides, dilation, uneven padding and groups, depthwise included."""

    name = "conv"
    positional = ("input", "weights")
    examples: ClassVar[dict[str, dict[str, Any]]] = {
        "float32": {
            "input": [[[[1, 2, 3], [4, 5, 6], [7, 8, 9]]]],
            "weights": [[[[1, 0], [0, -1]]]],
            "bias": [0.5],
        },
        "8 bits, channels last": {
            "input": {
                "dtype": "uint8",
                "shape": [1, 2, 2, 2],
                "data": [130, 120, 140, 128, 90, 200, 128, 135],
                "scale": 0.05,
                "zero_point": 128,
            },
            "weights": {"dtype": "int8", "shape": [1, 1, 1, 2], "data": [20, 50], "scale": 0.02},
            "layout": "NHWC",
            "activation": "relu",
            "output": {"dtype": "uint8", "scale": 0.02},
        },
    }

    input: Operand = Field(description="A batch of images, in `layout`.")
    weights: Operand
    bias: Operand | None = Field(
        None, description="One for each output channel: int32 in accumulator units, or float32."
    )
    layout: Layout = "NCHW"
    weights_layout: Annotated[Literal["OIHW", "OHWI", "HWIO", "IHWO"], cased(str.upper)] | None = (
        Field(
            None,
            description="By default `OIHW` with NCHW. With NHWC it is `OHWI`, or `IHWO` for "
            "depthwise weights of [1, H, W, O], and must be given if the shape fits another too.",
        )
    )
    strides: PairField = (1, 1)
    dilations: PairField = (1, 1)
    pads: PaddingField = Field(
        (0, 0, 0, 0),
        description="One number, [height, width], [top, left, bottom, right], `valid`, or `same` "
        "with any extra at the end. Padding holds real zeros.",
    )
    groups: int = Field(1, ge=1, description="The number of input channels makes it depthwise.")

    def lower(self, builder: Builder) -> Lowered:
        self._check_ranks()
        self._check_operands(weights_layout := self._weights_layout())
        builder.reserve_scales(self.weights.shape[weights_layout.index("O")])
        # The kernels know one layout, in which a pixel's channels lie together.
        inward, outward = axis_order(self.layout, "NHWC"), axis_order("NHWC", self.layout)
        image = builder.transpose(self.input, inward)
        weights = builder.transpose(self.weights, axis_order(weights_layout, "OHWI"))
        sums = self._sums(builder, image, weights)
        shape = [sums.shape[axis] for axis in outward]
        epilogue = self.epilogue(shape, sums.dtype).transposed(inward)
        bias = typed_bias(builder, self.bias, sums.of_integers, epilogue)
        output = builder.transpose(product.finish(builder, sums, bias, epilogue), outward)
        return Lowered({"output": output}, () if output.info.axis == 0 else ("input",))

    def _check_ranks(self) -> None:
        layouts = (self.layout, self.weights_layout or _USUAL_WEIGHTS[self.layout])
        for field, value, layout in zip(_FIELDS, (self.input, self.weights), layouts, strict=True):
            if value.rank != 4:
                cure = "; add a batch axis" if field == "input" and value.rank == 3 else ""
                raise invalid(field, f"has shape {list(value.shape)}, but must be {layout}{cure}")

    def _check_operands(self, weights_layout: str) -> None:
        product.check_types(self.input, self.weights, _FIELDS)
        if self.input.dtype == FLOAT32 and self.weights.dtype != FLOAT32:
            complaint = f"is float32, but the weights are {self.weights.dtype}"
            raise invalid("input.dtype", f"{complaint}; quantize it first, with requantize")
        self._check_channels(weights_layout)
        if self.input.info.axis is not None:
            raise invalid("input.axis", "cannot be used: the input takes one scale and zero point")
        if self.weights.info.axis not in (None, axis := weights_layout.index("O")):
            complaint = f"must be {axis}: weights may vary only along the output channel"
            if self._may_be_litert_depthwise():
                complaint += "; if they are LiteRT's depthwise ones, set groups to the channels"
            raise invalid("weights.axis", complaint)

    def _weights_layout(self) -> str:
        if self.weights_layout or self.layout == "NCHW":
            return self.weights_layout or "OIHW"
        # Every framework has a layout of its own to go with NHWC, and a wrong one might run.
        fits = self._fitting_layouts("NHWC")
        if "OHWI" in fits and len(fits) > 1:
            complaint = f"is missing, and weights of shape {list(self.weights.shape)} could be"
            raise invalid("weights_layout", f"{complaint} {_name(fits)}", "missing_field")
        return "IHWO" if fits == ["IHWO"] else "OHWI"

    def _fitting_layouts(self, layout: str) -> list[str]:
        """One for each different way in which the weights could be read, with input in `layout`."""
        shape = self.weights.shape
        readings: dict[tuple[str, ...], str] = {}
        for weights in _WEIGHTS_HOMES:
            given, taken = self._channels(layout, weights)
            fits = given == taken and shape[weights.index("O")] % self.groups == 0
            if fits and (weights != "IHWO" or shape[0] == 1):
                reading = (letter for letter, n in zip(weights, shape, strict=True) if n > 1)
                readings.setdefault(tuple(reading), weights)
        return list(readings.values())

    def _check_channels(self, weights_layout: str) -> None:
        given, taken = self._channels(self.layout, weights_layout)
        if given != taken:
            advice = ", or ".join(self._cures(given, taken // self.groups))
            raise GemmserveError(
                f"input has {given} channels as {self.layout}, but the weights take {taken} as "
                f"{weights_layout}; {f'set {advice}?' if advice else 'they must be equal'}",
                field="weights",
            )
        if (outputs := self.weights.shape[weights_layout.index("O")]) % self.groups:
            raise invalid("groups", f"must divide the weights' {outputs} output channels")

    def _channels(self, layout: str, weights_layout: str) -> tuple[int, int]:
        """Those that the input has, and those that the weights take."""
        taken = self.weights.shape[weights_layout.index("I")] * self.groups
        return self.input.shape[layout.index("C")], taken

    def _cures(self, channels: int, per_group: int) -> Iterator[str]:
        """Names every layout of the weights that fits, since a wrong one would run all the same."""
        for layout in ("NCHW", "NHWC"):
            if fits := self._fitting_layouts(layout):
                change = f"layout to {layout} and " * (layout != self.layout)
                yield f"{change}weights_layout to {_name(fits)}"
        if self._may_be_litert_depthwise():
            if self.groups != channels:
                yield f"weights_layout to {_name(['IHWO'])} and groups to {channels}"
        elif channels % per_group == 0:
            yield f"groups to {channels // per_group}"

    def _may_be_litert_depthwise(self) -> bool:
        channels, shape = self.input.shape[self.layout.index("C")], self.weights.shape
        return shape[0] == 1 and channels > 1 and shape[3] % channels == 0

    def _sums(self, builder: Builder, image: Value, weights: Value) -> product.Sums:
        batch, height, width, channels = image.shape
        outputs, *size, _ = weights.shape
        window, plane = slide(
            (height, width), (size[0], size[1]), self.strides, self.dilations, self.pads, "input"
        )
        padded = math.prod(_spanned(window, plane, axis) for axis in (0, 1)) * channels * 4
        if self.groups == channels > 1:
            width = _spanned(window, (0, min(plane[1], _DEPTHWISE_WIDTH)), 1)
            padded = max(padded, size[0] * width * _DEPTHWISE_PIXEL * (builder.limits.threads or 1))
        builder.reserve("the padded input", padded, "pads")
        if image.dtype != FLOAT32:
            product.check_depth(math.prod(weights.shape[1:]), image.info, weights.info, "weights")

        def step(stage: OutputStage, output: Buffer) -> steps.Step:
            return steps.Conv(
                input=image.buffer,
                weights=weights.buffer,
                input_zero_point=int(image.info.zero_point),
                weight_zero_point=product.weight_zero_points(weights.info, outputs),
                window=window,
                groups=self.groups,
                stage=stage,
                output=output,
            )

        return product.Sums(
            shape=(batch, *plane, outputs),
            step=step,
            fields=_FIELDS,
            dtype=FLOAT32 if image.dtype == FLOAT32 else INT32,
            input_scale=product.channel_scales(image.info, 4),
            weight_scale=product.channel_scales(weights.info, 4),
        )


def _name(layouts: list[str]) -> str:
    return " or ".join(f"{layout} (as in {_WEIGHTS_HOMES[layout]})" for layout in layouts)


def _spanned(window: steps.Window, plane: Shape, axis: int) -> int:
    """The pixels, padding included, from a window's first tap to the last one's last."""
    reach = (window.size[axis] - 1) * window.dilations[axis]
    return (plane[axis] - 1) * window.strides[axis] + reach + 1
