"""Puts a few nodes in front of any graph, so that it takes pixels, and a few behind it."""

from __future__ import annotations

import numpy as np

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Node, TensorSpec
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.operations.conversions.casts import Convert
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Activate
from gemmserve.engine.graph.operations.elementwise.arithmetic import Add, Multiply
from gemmserve.engine.graph.operations.fixed_point.quantization import Describe
from gemmserve.engine.graph.operations.layers.softmax import Softmax
from gemmserve.engine.graph.operations.movement.rearranging import Transpose
from gemmserve.engine.graph.operations.movement.shapes import Flatten, Identity
from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.images.card import ImageCard, Preprocessing
from gemmserve.engine.settings import EngineSettings
from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, Array
from gemmserve.kernels.steps import Curve

# The tensors that are added behind. Each is float32, with a row for each image.
EMBEDDING, LOGITS, SCORES = "image.embedding", "image.logits", "image.scores"

_AXES = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 3, 1, 2)}  # of pixels, in the order of an input
_SCORING = {"softmax": Softmax(), "sigmoid": Activate(Curve.SIGMOID), "identity": Identity()}


class ModelWithImages(Model):
    """It takes its own tensors like any other. `of_pixels` is its twin, with the same weights."""

    def __init__(self, graph: Graph, card: ImageCard, limits: EngineSettings) -> None:
        self.card = card
        self.pixels = pixels_name(graph)
        twin = with_pixels(graph, card)
        super().__init__(graph, limits)
        self.of_pixels = Model(_with_results(twin, card), limits)

    def check(self) -> None:
        """Raises unless the card fits the graph."""
        try:
            sample, builder = self.of_pixels.interface.sample or {}, Builder(self._limits)
            count = len(self.card.labels) if self.card.logits else 0
            if sample and self.card.logits:
                inputs = {name: builder.input(info, name) for name, info in sample.items()}
                count = self.of_pixels.lower(builder, inputs, [LOGITS]).result(LOGITS).shape[1]
        except GemmserveError as error:
            complaint = f"with images of {list(self.card.preprocessing.crop)}, {error}"
            raise GemmserveError(complaint, error.code, "model") from None
        if count != len(self.card.labels):
            complaint = f"the model has {count} classes, but {len(self.card.labels)} labels"
            raise GemmserveError(f"{complaint}; give one for each", "invalid", "labels")


def pixels_name(graph: Graph) -> str:
    """Of the input that takes the place of the model's own."""
    names = (*graph.inputs, *graph.constants, *(o for node in graph.nodes for o in node.outputs))
    return "image.pixels" if "pixels" in names else "pixels"


def with_pixels(graph: Graph, card: ImageCard) -> Graph:
    """A copy that computes the card's input from uint8 [images, height, width, channels]."""
    spec, pixels = _fitting_input(graph, card), pixels_name(graph)
    preprocessing = card.preprocessing
    inputs = {pixels: TensorSpec(UINT8, (spec.shape[0], *preprocessing.shape)), **graph.inputs}
    del inputs[card.input]
    twin = Graph(inputs, dict(graph.outputs), [], dict(graph.constants), graph.extras)
    label = "the preprocessing"
    x = twin.add(Convert(FLOAT32), pixels, label=label)
    if preprocessing.mean:
        # For a whole row of pixels, as three channels would not fill a vector.
        row = preprocessing.crop[1], 1
        scale, shift = (np.tile(one, row) for one in _scale_and_shift(preprocessing))
        x = twin.add(Add(), twin.add(Multiply(), x, scale, label=label), shift, label=label)
    if spec.dtype != FLOAT32:
        x = twin.add(Quantize(dtype=spec.dtype), x, *_input_levels(graph, card), label=label)
    twin.add(Transpose(_AXES[card.layout]), x, outputs=[card.input], label=label)
    twin.nodes += graph.nodes
    return twin


def as_input(pixels: Array, card: ImageCard) -> Array:
    """A float32 input for a batch of pixels: the very bytes that a device computes."""
    scale, shift = _scale_and_shift(card.preprocessing)
    return np.ascontiguousarray((pixels * scale + shift).transpose(_AXES[card.layout]))


def _scale_and_shift(preprocessing: Preprocessing) -> tuple[Array, Array]:
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    return (preprocessing.rescale / std).astype(FLOAT32), (-mean / std).astype(FLOAT32)


def _fitting_input(graph: Graph, card: ImageCard) -> TensorSpec:
    if (spec := graph.inputs.get(card.input)) is None:
        raise malformed(f"the model has no input {quoted(card.input)} for its images")
    given = [(DYNAMIC, *card.preprocessing.shape)[axis] for axis in _AXES[card.layout]]
    pairs = zip(spec.shape[1:], given[1:], strict=True)
    if len(spec.shape) != len(given) or any(n not in (DYNAMIC, wanted) for n, wanted in pairs):
        shapes = f"{list(spec.shape)}, but its preprocessing gives {given}"
        raise malformed(f"the model takes {shapes}; change --crop or --channels")
    if not (spec.dtype in (UINT8, INT8) or (spec.dtype == FLOAT32 and card.preprocessing.mean)):
        raise unsupported("an input for images must be 8-bit, or float32 with a mean and a std")
    return spec


def _input_levels(graph: Graph, card: ImageCard) -> tuple[Array | str, ...]:
    """The scale and the zero point of an 8-bit input."""
    dtype = graph.inputs[card.input].dtype
    if not card.preprocessing.mean:
        return np.array(1, FLOAT32), np.array(np.iinfo(dtype).min, dtype)
    if (spec := graph.inputs[card.input]).scale:
        return np.array(spec.scale, FLOAT32), np.array(spec.zero_point, dtype)
    for node in graph.nodes:
        if isinstance(node.operation, Dequantize) and node.inputs[0] == card.input:
            return node.inputs[1:]
    cure = "leave out --mean and --std, and it gets the pixels as they are"
    raise unsupported(f"the model's input is {dtype} and has no scale; {cure}")


def _with_results(graph: Graph, card: ImageCard) -> Graph:
    writers = {name: node for node in graph.nodes for name in node.outputs}
    for name, source in (EMBEDDING, card.embedding), (LOGITS, card.logits):
        if source:
            graph.add(Flatten(), _reals(graph, writers, source), outputs=[name])
            graph.outputs[name] = None
    if card.logits:
        graph.outputs[graph.add(_SCORING[card.scores], LOGITS, outputs=[SCORES])] = None
    return graph


def _reals(graph: Graph, writers: dict[str, Node], name: str) -> str:
    """A tensor as float32. Integers get the scale of the node that quantized them."""
    node = writers.get(name)
    for _ in writers:  # a graph with a cycle has not been refused yet
        if not (node and node.operation.keeps_values):
            break
        node = writers.get(node.input(0))
    if node and isinstance(node.operation, Quantize):
        return graph.add(Dequantize(node.operation.axis), name, *node.inputs[1:])
    if node and isinstance(node.operation, Describe):
        return graph.add(Dequantize(), name, *node.operation.quantization.arrays())
    return graph.add(Convert(FLOAT32), name)
