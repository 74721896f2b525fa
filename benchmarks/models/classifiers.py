"""ViT, ConvNeXt, EfficientNet and MobileNetV3 in PyTorch, with their published weights.

The last three read timm's files without timm, whose shapes give all but strides and activations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

Curve = Callable[[Tensor], Tensor]


class ViT(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        from transformers import ViTForImageClassification

        super().__init__()
        self.model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


class _Published(nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        weights = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
        for key, tensor in weights.items():
            self.register_buffer(key.replace(".", "_"), tensor)
        self.names = {key.rpartition(".")[0] for key in weights}

    def part(self, name: str, *kinds: str) -> list[Tensor]:
        keys = (f"{name}.{kind}".replace(".", "_") for kind in kinds or ("weight", "bias"))
        return [getattr(self, key, None) for key in keys]

    def blocks(self, stage: str) -> Iterator[str]:
        names = (f"{stage}.{index}" for index in count())
        return takewhile(lambda name: f"{name}.conv_dw" in self.names, names)

    def conv(self, x: Tensor, name: str, stride: int = 1, dilation: int = 1) -> Tensor:
        weights, bias = self.part(name)
        outputs, inputs, side = map(int, weights.shape[:3])
        padding = side // 2 * dilation if side % 2 else 0
        groups = outputs if inputs == 1 else 1
        return functional.conv2d(x, weights, bias, stride, padding, dilation, groups)


class ConvNeXt(_Published):
    def __init__(self) -> None:
        super().__init__("convnext_tiny.fb_in1k")

    def norm(self, x: Tensor, name: str) -> Tensor:
        """It leaves the channels last."""
        gain, bias = self.part(name)
        return functional.layer_norm(x.permute(0, 2, 3, 1), gain.shape, gain, bias, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x, "stem.0", 4), "stem.1").permute(0, 3, 1, 2)
        for stage in (f"stages.{index}" for index in range(4)):
            if f"{stage}.downsample.0" in self.names:
                x = self.norm(x, f"{stage}.downsample.0").permute(0, 3, 1, 2)
                x = self.conv(x, f"{stage}.downsample.1", 2)
            for block in self.blocks(f"{stage}.blocks"):
                y = self.norm(self.conv(x, f"{block}.conv_dw"), f"{block}.norm")
                y = functional.gelu(functional.linear(y, *self.part(f"{block}.mlp.fc1")))
                y = functional.linear(y, *self.part(f"{block}.mlp.fc2")).permute(0, 3, 1, 2)
                x = y * self.part(block, "gamma")[0].reshape(1, -1, 1, 1) + x
        x = self.norm(functional.adaptive_avg_pool2d(x, 1), "head.norm")
        return functional.linear(x.flatten(1), *self.part("head.fc"))


class _InvertedResiduals(_Published):
    squeeze: Curve
    gate: Curve

    def normed(self, x: Tensor, conv: str, norm: str, stride: int = 1, dilation: int = 1) -> Tensor:
        statistics = self.part(norm, "running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(self.conv(x, conv, stride, dilation), *statistics)

    def stage(self, x: Tensor, index: int, stride: int, curve: Curve, dilation: int = 1) -> Tensor:
        for number, block in enumerate(self.blocks(f"blocks.{index}")):
            y, norms = x, (f"{block}.bn{n}" for n in count(1))
            if index:
                y = curve(self.normed(y, f"{block}.conv_pw", next(norms)))
            step = 1 if number else stride
            y = curve(self.normed(y, f"{block}.conv_dw", next(norms), step, dilation))
            if f"{block}.se.conv_reduce" in self.names:
                means = self.conv(y.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce")
                y = y * self.gate(self.conv(self.squeeze(means), f"{block}.se.conv_expand"))
            y = self.normed(y, f"{block}.conv_pwl" if index else f"{block}.conv_pw", next(norms))
            x = y + x if number or (not index and y.shape[1] == x.shape[1]) else y
        return x


class EfficientNet(_InvertedResiduals):
    def __init__(self) -> None:
        super().__init__("efficientnet_b0.ra_in1k")
        self.squeeze, self.gate = functional.silu, torch.sigmoid

    def forward(self, x: Tensor) -> Tensor:
        x = functional.silu(self.normed(x, "conv_stem", "bn1", 2))
        for index, stride in enumerate((1, 2, 2, 2, 1, 2, 1)):
            x = self.stage(x, index, stride, functional.silu)
        x = functional.adaptive_avg_pool2d(functional.silu(self.normed(x, "conv_head", "bn2")), 1)
        return functional.linear(x.flatten(1), *self.part("classifier"))


class MobileNetV3(_InvertedResiduals):
    def __init__(self) -> None:
        super().__init__("mobilenetv3_large_100.ra_in1k")
        self.squeeze, self.gate = functional.relu, functional.hardsigmoid

    def features(self, x: Tensor, last: Sequence[int] = (2, 1)) -> Tensor:
        """`last` is the stride and the dilation of the last stage."""
        x = functional.hardswish(self.normed(x, "conv_stem", "bn1", 2))
        for index, stride in enumerate((1, 2, 2, 2, 1)):
            x = self.stage(x, index, stride, functional.relu if index < 3 else functional.hardswish)
        x = self.stage(x, 5, last[0], functional.hardswish, last[1])
        return functional.hardswish(self.normed(x, "blocks.6.0.conv", "blocks.6.0.bn1"))

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(functional.adaptive_avg_pool2d(self.features(x), 1), "conv_head")
        return functional.linear(functional.hardswish(x).flatten(1), *self.part("classifier"))
