"""ResNet-18 and ResNet-50 in PyTorch, with timm's names for their parameters."""

from __future__ import annotations

from typing import Any

from torch import nn

_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def _conv(inputs: int, outputs: int, size: int, stride: int) -> Any:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int, is_basic: bool) -> None:
        super().__init__()
        basic = [(width, 3, stride), (width, 3, 1)]
        bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.layers, self.outputs = [], inputs
        for number, (outputs, *window) in enumerate(basic if is_basic else bottleneck, 1):
            self.layers.append((_conv(self.outputs, outputs, *window), nn.BatchNorm2d(outputs)))
            self.add_module(f"conv{number}", self.layers[-1][0])
            self.add_module(f"bn{number}", self.layers[-1][1])
            self.outputs = outputs
        self.downsample = nn.Sequential()
        if (inputs, stride) != (outputs, 1):
            self.downsample.extend([_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Any) -> Any:
        y = x
        for index, (convolve, normalize) in enumerate(self.layers):
            y = normalize(convolve(y.relu() if index else y))
        return (y + self.downsample(x)).relu()


def network(name: str) -> Any:
    model, channels = nn.Sequential(), 64
    model.add_module("conv1", _conv(3, channels, 7, 2))
    model.add_module("bn1", nn.BatchNorm2d(channels))
    model.add_module("act1", nn.ReLU())
    model.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
    for stage, count in enumerate(_BLOCKS[name]):
        blocks = nn.Sequential()
        for index in range(count):
            stride = 2 if stage and not index else 1
            blocks.append(_Block(channels, 64 << stage, stride, is_basic=name == "resnet18"))
            channels = blocks[-1].outputs
        model.add_module(f"layer{stage + 1}", blocks)
    model.add_module("pool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("fc", nn.Linear(channels, 1000))
    return model
