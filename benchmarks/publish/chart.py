"""One thread's speed over the best exact peer, as bars in SVG."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.publish.cases import ISAS, load

_GROUPS = (
    ("ResNet-18", "models-1", "ResNet-18"),
    ("ResNet-50", "models-1", "ResNet-50"),
    ("3×3 on 56²×64", "int8", "56x56x64-k3s1-o64"),
    ("1×1 on 56²×64", "int8", "56x56x64-k1s1-o256"),
    ("3×3 depthwise", "int8", "112x112x32-k3s1-dw"),
    ("GEMM 1024³", "int8", "1024x1024x1024"),
    ("GEMM 16×1024²", "int8", "16x1024x1024"),
)
_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_WIDTH, _HEIGHT, _FLOOR, _LEFT = 860, 320, 285, 30
_PER_UNIT, _BAR, _GROUP = 62, 32, 116  # pixels


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def _shapes() -> Iterator[str]:
    yield _box(0, 0, _WIDTH, _HEIGHT, "white")
    yield _text(_LEFT, 26, "int8 speed over the fastest exact peer (the line), one thread", "start")
    for series, (isa, name) in enumerate(ISAS.items()):
        colour, key = _COLOURS[series], _WIDTH - 140
        yield _box(key, 15 + 20 * series, 13, 13, colour)
        yield _text(key + 19, 26 + 20 * series, name, "start")
        for group, (_, run, title) in enumerate(_GROUPS):
            ratio = load(f"{isa}-{run}")[title]["ratio"]
            x, height = _LEFT + group * _GROUP + series * _BAR, round(ratio * _PER_UNIT)
            yield _box(x, _FLOOR - height, _BAR - 2, height, colour)
            yield _text(x + _BAR / 2 - 1, _FLOOR - max(height, _PER_UNIT) - 6, f"{ratio:.2f}")
    for group, (label, *_) in enumerate(_GROUPS):
        yield _text(_LEFT + group * _GROUP + 1.5 * _BAR, _FLOOR + 20, label)
    yield _box(_LEFT - 10, _FLOOR - _PER_UNIT, _WIDTH - 2 * _LEFT + 10, 1, "black")


def svg() -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return "\n".join([f'{start} font-family="sans-serif" font-size="12">', *_shapes(), "</svg>\n"])
