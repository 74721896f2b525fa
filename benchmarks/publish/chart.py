"""One thread's speed over the best peer, as bars in SVG."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.publish.cases import ISAS, load, text_runs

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
_TALLEST, _BAR = 210, 32  # pixels

Bars = dict[str, dict[str, float]]  # ratios, by their group's label and then by instruction set


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def _shapes(title: str, bars: Bars) -> Iterator[str]:
    unit = round(_TALLEST / max(ratio for group in bars.values() for ratio in group.values()))
    pitch = (_WIDTH - _LEFT - 18) // len(bars)
    yield _box(0, 0, _WIDTH, _HEIGHT, "white")
    yield _text(_LEFT, 26, title, "start")
    for series, isa in enumerate(next(iter(bars.values()))):
        colour, key = _COLOURS[series], _WIDTH - 140
        yield _box(key, 15 + 20 * series, 13, 13, colour)
        yield _text(key + 19, 26 + 20 * series, ISAS[isa], "start")
        for group, ratios in enumerate(bars.values()):
            x, height = _LEFT + group * pitch + series * _BAR, round(ratios[isa] * unit)
            yield _box(x, _FLOOR - height, _BAR - 2, height, colour)
            yield _text(x + _BAR / 2 - 1, _FLOOR - max(height, unit) - 6, f"{ratios[isa]:.2f}")
    for group, (label, ratios) in enumerate(bars.items()):
        yield _text(_LEFT + group * pitch + len(ratios) * _BAR / 2, _FLOOR + 20, label)
    yield _box(_LEFT - 10, _FLOOR - unit, _WIDTH - 2 * _LEFT + 10, 1, "black")


def svg(title: str, bars: Bars) -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    opening = f'{start} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *_shapes(title, bars), "</svg>\n"])


def products() -> str:
    bars = {
        label: {isa: load(f"{isa}-{run}")[title]["ratio"] for isa in ISAS}
        for label, run, title in _GROUPS
    }
    return svg("int8 speed over the fastest exact peer (the line), one thread", bars)


def text() -> str:
    bars: Bars = {}
    for (isa, threads), cases in text_runs().items():
        for title, case in cases.items() if threads == 1 else ():
            bars.setdefault(title, {})[isa] = case["over_faithful"]
    return svg("Embedding speed over the fastest faithful peer (the line), one thread", bars)
