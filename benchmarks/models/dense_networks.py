"""Two segmenters and a detector in PyTorch. Their weights are drawn, but for DeepLab's backbone."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.classifiers import MobileNetV3


def _unit(
    inputs: int, outputs: int, side: int = 3, stride: int = 1, dilation: int = 1, silu: bool = False
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2 * dilation, dilation, bias=False)
    norm = nn.BatchNorm2d(outputs, eps=1e-3, momentum=None)
    # Above zero, units are mostly linear, so that the network does not amplify every rounding.
    nn.init.uniform_(norm.bias, 0.5, 1.5)
    return nn.Sequential(conv, norm, nn.SiLU() if silu else nn.ReLU())


def _twice(inputs: int, outputs: int, silu: bool = False) -> nn.Module:
    return nn.Sequential(_unit(inputs, outputs, silu=silu), _unit(outputs, outputs, silu=silu))


class UNet(nn.Module):  # type: ignore[misc]
    """Five levels, from 16 channels to 256, with transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        widths = [16, 32, 64, 128, 256]
        self.down = nn.ModuleList(map(_twice, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(_twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class DeepLabV3(nn.Module):  # type: ignore[misc]
    """On MobileNetV3 at a stride of 16, for 21 classes."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = MobileNetV3()
        dilated = (_unit(960, 256, dilation=rate) for rate in (6, 12, 18))
        self.branches = nn.ModuleList([_unit(960, 256, 1), *dilated])
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), _unit(960, 256, 1))
        self.head = nn.Sequential(_unit(5 * 256, 256, 1), _unit(256, 256), nn.Conv2d(256, 21, 1))

    def forward(self, image: Tensor) -> Tensor:
        x = self.backbone.features(image, last=(1, 2))
        pooled = functional.interpolate(self.pooled(x), x.shape[2:], mode="bilinear")
        x = self.head(torch.cat([*(branch(x) for branch in self.branches), pooled], 1))
        return functional.interpolate(x, image.shape[2:], mode="bilinear")


class _Partial(nn.Module):  # type: ignore[misc]
    """Half of the channels pass through bottlenecks, and all of their results are joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first = _unit(inputs, outputs, 1, silu=True)
        self.inner = nn.ModuleList(_twice(half, half, silu=True) for _ in range(depth))
        self.last = _unit((2 + depth) * half, outputs, 1, silu=True)
        self.half_width = half

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).split(self.half_width, 1))
        for block in self.inner:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):  # type: ignore[misc]
    """In the shape of YOLOv8n. Each place gives four expected distances and 80 class scores."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(3, 16, stride=2, silu=True)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(n // 2, n, stride=2, silu=True), _Partial(n, n, depth, True))
            for n, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.widen = _unit(256, 128, 1, silu=True), _unit(512, 256, 1, silu=True)
        self.up = nn.ModuleList([_Partial(384, 128), _Partial(192, 64)])
        self.shrink = nn.ModuleList(_unit(n, n, stride=2, silu=True) for n in (64, 128))
        self.down = nn.ModuleList([_Partial(192, 128), _Partial(384, 256)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(_twice(n, width, silu=True), nn.Conv2d(width, width, 1))
                for n in (64, 128, 256)
            )
            for width in (64, 80)
        )
        self.register_buffer("bins", torch.arange(16.0).reshape(1, 16, 1, 1) / 16)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.narrow(levels.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        rising = [self.widen(torch.cat(pools, 1))]
        for block in self.up:
            larger = functional.interpolate(rising[-1], scale_factor=2.0)
            rising.append(block(torch.cat([larger, levels.pop()], 1)))
        falling = [rising.pop()]
        for shrink, block in zip(self.shrink, self.down, strict=True):
            falling.append(block(torch.cat([shrink(falling[-1]), rising.pop()], 1)))
        return self.head(falling)

    def head(self, levels: list[Tensor]) -> Tensor:
        batch, heads = levels[0].shape[0], zip(levels, self.boxes, self.classes, strict=True)
        flat = [torch.cat([box(x), kind(x)], 1).view(batch, 144, -1) for x, box, kind in heads]
        boxes, scores = torch.cat(flat, 2).split([64, 80], 1)
        shares = boxes.view(batch, 4, 16, -1).transpose(2, 1).softmax(1)
        distances = functional.conv2d(shares, self.bins).view(batch, 4, -1)
        return torch.cat([distances, scores.sigmoid()], 1)
