"""ResNet, as transformers and timm save it. The weights say how deep and how wide it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count, takewhile
from typing import NamedTuple

from gemmserve.engine.graph.operations.elementwise.arithmetic import Add
from gemmserve.engine.graph.operations.layers.pools import GlobalAveragePool, MaxPool
from gemmserve.engine.graph.operations.layers.products import Dense
from gemmserve.engine.graph.operations.movement.shapes import Flatten
from gemmserve.engine.graph.operations.shared.windows import WindowSpec
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.importers.hub.image_network import (
    EMBEDDING,
    INPUT,
    LOGITS,
    ImageFamily,
    ImageNetwork,
)

# Variants with a letter after the number have other stems, shortcuts or norms.
TIMM_ARCHITECTURES = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")

_POOL = MaxPool(WindowSpec(size=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1)))


class Names(NamedTuple):
    """Of the weights. A pair is a convolution and its batch norm."""

    stem: tuple[str, str]
    block: str  # of a stage and a place in it
    layer: tuple[str, str]  # of a place in the block
    shortcut: tuple[str, str]
    head: str
    first: int  # the number of the first stage, and of a block's first layer


_TRANSFORMERS = Names(
    stem=("embedder.embedder.convolution", "embedder.embedder.normalization"),
    block="encoder.stages.{}.layers.{}",
    layer=("layer.{}.convolution", "layer.{}.normalization"),
    shortcut=("shortcut.convolution", "shortcut.normalization"),
    head="classifier.1",
    first=0,
)
_TIMM = Names(
    stem=("conv1", "bn1"),
    block="layer{}.{}",
    layer=("conv{}", "bn{}"),
    shortcut=("downsample.0", "downsample.1"),
    head="fc",
    first=1,
)


def _build(net: ImageNetwork, names: Names, classifies: bool) -> None:
    net.config.allow(hidden_act="relu")
    halves_first = net.config.get("downsample_in_first_stage", bool, False)
    x = net.add(_POOL, "stem.pool", net.relu(net.conv(INPUT, *names.stem, stride=2)))
    depths = []
    for stage in count(names.first):
        every = (names.block.format(stage, place) for place in count())
        if not (blocks := list(takewhile(lambda block: _layers(net, names, block), every))):
            break
        for block in blocks:
            halves = block == blocks[0] and (halves_first or stage > names.first)
            x = _block(net, names, x, block, 2 if halves else 1)
        depths.append(len(blocks))
    if not depths or depths != net.config.get("depths", list, depths):
        raise malformed(f"the model's weights have stages of {depths} blocks, unlike its settings")
    x = net.add(Flatten(), EMBEDDING, net.add(GlobalAveragePool(), "pool", x))
    if classifies:
        parts = (f"{names.head}.weight", f"{names.head}.bias")
        head = (net.constant(name, net.weights[name]) for name in parts)
        net.add(Dense(transpose_b=True), LOGITS, x, *head)


def _layers(net: ImageNetwork, names: Names, block: str) -> list[tuple[str, str]]:
    conv, norm = names.layer
    every: Iterator[tuple[str, str]] = (
        (f"{block}.{conv.format(place)}", f"{block}.{norm.format(place)}")
        for place in count(names.first)
    )
    return list(takewhile(lambda pair: f"{pair[0]}.weight" in net.weights, every))


def _block(net: ImageNetwork, names: Names, x: str, block: str, stride: int) -> str:
    layers, skip = _layers(net, names, block), x
    conv, norm = (f"{block}.{name}" for name in names.shortcut)
    if f"{conv}.weight" in net.weights:
        skip = net.conv(x, conv, norm, stride)
    # A bottleneck, of three layers, halves the image in its middle one.
    in_middle = len(layers) == 3 and not net.config.get("downsample_in_bottleneck", bool, False)
    channels = 0
    for place, (conv, norm) in enumerate(layers):
        filters, seen = net.shaped(f"{conv}.weight", None, None, None, None).shape[:2]
        halving, groups = stride if place == in_middle else 1, max(channels // seen, 1)
        x = net.conv(net.relu(x) if place else x, conv, norm, halving, groups)
        channels = filters
    return net.relu(net.add(Add(), block, x, skip))


FAMILY = ImageFamily(("resnet",), "ConvNext", lambda net, head: _build(net, _TRANSFORMERS, head))
TIMM_FAMILY = ImageFamily(("timm_model",), "", lambda net, head: _build(net, _TIMM, head))
