"""Each function gives the rows of one table, headings first."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from benchmarks.publish.cases import ISAS, Case, load

Rows = Iterator[Iterable[str]]


def _ratio(case: Case) -> str:
    """Bold if it misses its target."""
    text = f"{case['ratio']:.2f}×"
    return f"**{text}**" if case["ratio"] < (case["target"] or 0) else text


def _speed(case: Case) -> str:
    return f"{_ratio(case)} · {case['gops']:.0f} · {case['of_peak']:.0%}"


def _model_speed(case: Case) -> str:
    return f"{_ratio(case)} · {case['us'] / 1e3:.1f} ms"


def _saturating(case: Case) -> str:
    if not case["best_inexact"]:
        return ""
    microseconds, wrong = case["peers"][case["best_inexact"]]
    return f"{case['us'] / microseconds:.2f}× ours, {wrong:.0%} wrong"


def _mean(cases: dict[str, Case]) -> str:
    return f"{statistics.geometric_mean(case['ratio'] for case in cases.values()):.2f}×"


def _spread(extras: list[float]) -> str:
    misses = sum(extra > 0.1 for extra in extras)
    count = f"**{misses}**" if misses else "0"
    return f"{statistics.median(extras):z.0%} · {max(extras):.0%} · {count} of {len(extras)}"


def int8() -> Rows:
    runs = [load(f"{isa}-int8") for isa in ISAS]
    yield "Case", *ISAS.values(), "Fastest saturating peer on AVX2"
    for title, first in runs[0].items():
        yield f"`{title}`", *(_speed(run[title]) for run in runs), _saturating(first)
    yield "Geometric mean", *map(_mean, runs), ""


def side_by_side(name: str, isas: tuple[str, ...], cell: Callable[[Case], str]) -> Rows:
    runs = [load(f"{isa}-{name}") for isa in isas]
    yield "Case", *(ISAS[isa] for isa in isas)
    for title in runs[0]:
        yield f"`{title}`", *(cell(run[title]) for run in runs)
    yield "Geometric mean", *map(_mean, runs)


def rules() -> Rows:
    yield "Extra time: median · largest · cases over 10%", *ISAS.values()
    runs = [load(f"{isa}-int8").values() for isa in ISAS]
    for rule in next(iter(runs[0]))["rules"]:
        yield f"`{rule}`", *(_spread([case["rules"][rule] - 1 for case in run]) for run in runs)


def models() -> Rows:
    yield "Model", "Threads", *ISAS.values(), "Fastest saturating peer on AVX2"
    for title in load("avx2-models-1"):
        for threads in (1, 2, 16):
            cases = [load(f"{isa}-models-{threads}")[title] for isa in ISAS]
            yield title, str(threads), *map(_model_speed, cases), _saturating(cases[0])


def threads() -> Rows:
    yield "Case", "Threads", *ISAS.values()
    for title in load("avx2-large-2"):
        for count in (2, 16):
            cells = (_speed(load(f"{isa}-large-{count}")[title]) for isa in ISAS)
            yield f"`{title}`", str(count), *cells


def operators() -> Rows:
    yield "Case", "ms", "Peer", "Ratio", "Target"
    for title, case in load("operators").items():
        yield title, f"{case['ms']:.1f}", case["peer"], _ratio(case), f"{case['target']}×"


def wire() -> Rows:
    yield "Case", "Server", "Requests a second", "One client, µs", "Our ratio"
    for title, case in load("wire").items():
        ours = case["servers"]["gemmserve"]["per_second"]
        for name, figures in case["servers"].items():
            rate, first = figures["per_second"], name == "gemmserve"
            ratio = "" if first else f"{ours / rate:.2f}×"
            yield title * first, name, f"{rate:,.0f}", f"{figures['alone_us']:,.0f}", ratio


def gpu() -> Rows:
    yield "Case", "µs", "TOP/s", "Over the peers", "Over HTTP, ms"
    for title, case in load("gpu").items():
        time = f"{case['us']:.1f}"
        if "with_transfers_us" in case:
            time += f"; {case['with_transfers_us']:.0f} with transfers"
        peers = "; ".join(f"{us / case['us']:.2f}× {name}" for name, us in case["peers_us"].items())
        http = f"{case['http_us'] / 1e3:.1f}" if "http_us" in case else ""
        yield title, time, f"{case['operations'] / case['us'] / 1e6:,.0f}", peers, http


TABLES: dict[str, Callable[[], Rows]] = {
    **{table.__name__: table for table in (int8, rules, models, threads, operators, wire, gpu)},
    "asymmetric": partial(side_by_side, "asymmetric", tuple(ISAS), _ratio),
    "uniform": partial(side_by_side, "uniform", ("avx2",), _ratio),
    "zen4": partial(side_by_side, "zen4", ("avx2", "avx512_vnni"), _speed),
    "float32": partial(side_by_side, "float32", ("avx2", "avx512_vnni"), _speed),
}


def markdown(name: str) -> str:
    heading, *rows = (list(row) for row in TABLES[name]())
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))
