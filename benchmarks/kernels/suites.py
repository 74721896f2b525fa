"""Which cases are timed, and the ratio to the best exact peer that each should reach."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.harness.problems import Offsets
from benchmarks.harness.shapes import Conv, Gemm, Shape


@dataclass(frozen=True)
class Suite:
    shapes: tuple[Shape, ...]
    offsets: Offsets


def _bottleneck_stage(size: int, width: int) -> tuple[Shape, ...]:
    """The layers of a ResNet-50 stage that halves its image to `size`, less the plain 3×3."""
    return (
        Conv(2 * size, 2 * width, width, 1),
        Conv(2 * size, width, width, 3, 2),
        Conv(2 * size, 2 * width, 4 * width, 1, 2),
        Conv(size, width, 4 * width, 1),
        Conv(size, 4 * width, width, 1),
    )


def _basic_stage(size: int, width: int) -> tuple[Shape, ...]:
    """The layers of a ResNet-18 stage that halves its image to `size`."""
    return (
        Conv(2 * size, width // 2, width, 3, 2),
        Conv(2 * size, width // 2, width, 1, 2),
        Conv(size, width, width, 3),
    )


_STEM = Conv(224, 3, 64, 7, 2)
_CORE = (
    Gemm(1, 4096, 4096),
    Gemm(16, 1024, 1024),
    Gemm(128, 384, 1536),
    Gemm(128, 768, 3072),
    Gemm(1024, 1024, 1024),
    Gemm(64, 64, 64),
    Conv(56, 64, 64, 3),
    Conv(14, 256, 256, 3),
    Conv(7, 512, 512, 3),
    Conv(56, 64, 256, 1),
    _STEM,
    Conv(112, 32, 32, 3, depthwise=True),
)
_NEIGHBOURS = (
    Gemm(1, 1000, 3000),
    Gemm(4, 4096, 1024),
    Gemm(13, 1000, 1000),
    Gemm(130, 500, 1500),
    Gemm(197, 768, 768),
    Gemm(512, 3072, 768),
    Conv(57, 48, 80, 3),
    Conv(30, 96, 96, 3),
    Conv(15, 200, 264, 3),
    Conv(28, 144, 40, 1),
    Conv(28, 240, 240, 5, depthwise=True),
    Conv(14, 384, 384, 3, depthwise=True),
)
_STRIDED = (
    Conv(224, 3, 32, 3, 2),
    Conv(56, 128, 128, 3, 2),
    Conv(29, 96, 192, 3, 2),
    Conv(56, 256, 512, 1, 2),
    Conv(112, 96, 96, 3, 2, depthwise=True),
)
_STAGES = ((28, 128), (14, 256), (7, 512))
_RESNET18 = (
    _STEM,
    Conv(56, 64, 64, 3),
    *(layer for stage in _STAGES for layer in _basic_stage(*stage)),
    Gemm(1, 512, 1000),
)
_RESNET50 = (
    Conv(56, 64, 64, 1),
    Conv(56, 64, 256, 1),
    Conv(56, 256, 64, 1),
    *(layer for stage in _STAGES for layer in _bottleneck_stage(*stage)),
    Gemm(1, 2048, 1000),
)
_SHIFTED = Offsets(bias=True, input=101, output=140)
_AFTER_RELU = Offsets(bias=True, input=0, output=120)

SUITES = {
    "core": Suite(_CORE, Offsets()),
    "shifted": Suite(_CORE, _SHIFTED),
    "asymmetric": Suite(_CORE, Offsets(bias=True, input=121, weights=3, output=140)),
    "neighbours": Suite(_NEIGHBOURS, _SHIFTED),
    "strided": Suite(_STRIDED, _SHIFTED),
    "resnet18": Suite(_RESNET18, _AFTER_RELU),
    "resnet50": Suite(_RESNET50, _AFTER_RELU),  # the layers that ResNet-18 lacks
}

_TARGET_COLUMNS = ("avx2", "avx512_vnni", "amx")
_MODEL_TARGETS = {"resnet18": (2.0, 1.2, 1.2), "resnet50": (1.5, 1.2, 1.2)}
_SHARE_WITH_THREADS = 0.9


def target(shape: Shape, dtype: str, weights: str, isa: str, threads: int) -> float | None:
    row = _int8_targets(shape, weights) if dtype == "int8" else _float_targets(shape)
    return _pick(row, isa, threads)


def model_target(name: str, isa: str, threads: int) -> float | None:
    return _pick(_MODEL_TARGETS.get(name, ()), isa, threads)


def _pick(row: tuple[float, ...], isa: str, threads: int) -> float | None:
    goal = dict(zip(_TARGET_COLUMNS, row, strict=False)).get(isa)
    return goal if goal is None or threads == 1 else round(goal * _SHARE_WITH_THREADS, 3)


def _is_plain_3x3(shape: Conv) -> bool:
    return (shape.kernel, shape.stride, shape.depthwise) == (3, 1, False)


def _int8_targets(shape: Shape, weights: str) -> tuple[float, ...]:
    if isinstance(shape, Gemm):
        if shape.m < 128:
            return (1.2, 1.1, 1.1)
        return (1.3 if weights == "gaussian" else 1.1, 1.05, 1.2)
    if not _is_plain_3x3(shape):
        return (1.15, 1.1, 1.1)
    return (3.0, 1.3, 1.2) if shape.size >= 14 else (1.7, 1.1, 1.1)


def _float_targets(shape: Shape) -> tuple[float, ...]:
    if isinstance(shape, Gemm):
        return (1.0, 1.0)
    return (0.9, 0.9) if _is_plain_3x3(shape) else ()
