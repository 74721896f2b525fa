"""Each function gives the rows of one table, headings first."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator

from benchmarks.publish.cases import ISAS, Case, load, text_runs

Rows = Iterator[Iterable[str]]


def _times(ratio: float) -> str:
    """Bold if we lose."""
    text = f"{ratio:.2f}×"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def _ratio(case: Case) -> str:
    return _times(case["ratio"])


def _speed(case: Case) -> str:
    return f"{_ratio(case)} · {case['gops']:.0f}"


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
    return f"{statistics.median(extras):z.0%} · {max(extras):.0%}"


def text() -> Rows:
    runs = text_runs()
    titles = list(next(iter(runs.values())))
    yield "Instruction set", "Threads", *titles, "Geometric mean", "Over peers of any fidelity"
    for (isa, count), cases in runs.items():
        cells = (
            f"{_times(case['over_faithful'])} · {case['contenders']['gemmserve']['us']:.0f}"
            for case in map(cases.__getitem__, titles)
        )
        means = (
            _times(statistics.geometric_mean(case[ratio] for case in cases.values()))
            for ratio in ("over_faithful", "over_any")
        )
        yield ISAS[isa], str(count), *cells, *means


def text_peers() -> Rows:
    """Fidelity is that with VNNI, where no peer's sums saturate."""
    runs = {isa: cases for (isa, count), cases in text_runs().items() if count == 1}
    speeds = (f"{ISAS[isa]}, µs" for isa in runs)
    yield "Model", "Library", *speeds, "Mean · worst cosine", "Bytes change with the batch"
    for model in "MiniLM", "MPNet":
        found = {isa: cases[f"{model}, passages"]["contenders"] for isa, cases in runs.items()}
        everyone = {name: one for each in found.values() for name, one in each.items()}
        for row, (name, one) in enumerate((everyone | found["avx512_vnni"]).items()):
            times = (f"{each[name]['us']:.0f}" if name in each else "" for each in found.values())
            losses = (one[key] for key in ("mean_loss", "worst_loss") if one[key] is not None)
            cosines = " · ".join(f"{1 - loss:.5f}" for loss in losses) or "not measured"
            cosines += "" if one["faithful"] else ", not faithful"
            yield model * (row == 0), name, *times, cosines, "yes" if one["changes"] else "no"


def images() -> Rows:
    runs = {name: load(f"images-{isa}-1") for isa, name in ISAS.items() if isa != "amx"}
    yield "Library", *(f"{name}: ms · worst cosine" for name in runs)

    def cell(case: Case) -> str:
        verdict = "" if case["faithful"] else ", not faithful"
        return f"{case['ms']:.0f} · {1 - case['worst_loss']:.4f}{verdict}"

    for library in runs[ISAS["avx512_vnni"]]:
        yield library, *(cell(run[library]) if library in run else "" for run in runs.values())

    def ratio(run: dict[str, Case], faithful: bool) -> str:
        peers = (case for name, case in run.items() if name != "gemmserve")
        fastest = min(case["ms"] for case in peers if case["faithful"] or not faithful)
        return _times(fastest / run["gemmserve"]["ms"])

    yield "Ours, over the fastest faithful peer", *(ratio(run, True) for run in runs.values())
    yield "Over the fastest of any fidelity", *(ratio(run, False) for run in runs.values())


def image_fidelity() -> Rows:
    scores = "Largest error of a probability", "Same five best", "Same best, where it leads by 0.2"
    yield "Model", "Precision", "Worst cosine", *scores
    for title, case in load("images-fidelity").items():
        cells = ["", "", ""]
        if (error := case["score_error"]) is not None:
            cells = [
                f"{error:.6f}",
                str(case["same_five"]),
                "{same_best} of {clear}".format_map(case),
            ]
        yield *title.split(", "), f"{1 - case['worst_loss']:.6f}", *cells


def int8() -> Rows:
    columns = {f"Emerald Rapids, {name}": f"{isa}-int8" for isa, name in ISAS.items()}
    columns |= {f"Ice Lake, {ISAS[isa]}": f"{isa}-icelake" for isa in ("avx2", "avx512_vnni")}
    runs = [load(file) for file in columns.values()]
    yield "Case", *columns, "Fastest saturating peer on the Emerald Rapids with AVX2"
    for title, first in runs[0].items():
        yield f"`{title}`", *(_speed(run[title]) for run in runs), _saturating(first)
    yield "Geometric mean", *map(_mean, runs), ""


def float32() -> Rows:
    isas = {"avx2": "AVX2", "avx512_vnni": "AVX-512"}
    runs = [load(f"{isa}-float32") for isa in isas]
    yield "Case", *isas.values()
    for title in runs[0]:
        yield f"`{title}`", *(_speed(run[title]) for run in runs)
    yield "Geometric mean", *map(_mean, runs)


def other_weights() -> Rows:
    yield "Weights", "Instruction set", "Geometric mean", "Worst case"
    runs = [("With a zero point", isa, "asymmetric") for isa in ISAS]
    for weights, isa, name in (*runs, ("Uniform", "avx2", "uniform")):
        cases = load(f"{isa}-{name}")
        worst = min(cases, key=lambda title: cases[title]["ratio"])
        yield weights, ISAS[isa], _mean(cases), f"{_ratio(cases[worst])} at `{worst}`"


def rules() -> Rows:
    yield "Extra time: median · largest", *ISAS.values()
    runs = [load(f"{isa}-int8").values() for isa in ISAS]
    for rule in next(iter(runs[0]))["rules"]:
        yield f"`{rule}`", *(_spread([case["rules"][rule] - 1 for case in run]) for run in runs)


def models() -> Rows:
    yield "Model", "Threads", *ISAS.values(), "Fastest saturating peer on AVX2"
    for title in load("avx2-models-1"):
        for threads in (1, 2, 16):
            cases = [load(f"{isa}-models-{threads}")[title] for isa in ISAS]
            yield title, str(threads), *map(_model_speed, cases), _saturating(cases[0])


def everyday() -> Rows:
    cases = load("everyday")
    for case in cases.values():
        case["ratio"] = case["peer_ms"] / case["ms"]
    yield "Model", "ms", "Peer, ms", "Ratio"
    for title, case in cases.items():
        yield f"`{title}`", f"{case['ms']:.3g}", f"{case['peer_ms']:.3g}", _ratio(case)
    yield "Geometric mean", "", "", _mean(cases)


def threads() -> Rows:
    yield "Case", "Threads", *ISAS.values()
    for title in load("avx2-large-2"):
        for count in (2, 16):
            cells = (_speed(load(f"{isa}-large-{count}")[title]) for isa in ISAS)
            yield f"`{title}`", str(count), *cells


def quantizer() -> Rows:
    classes = "Same top class", "Where float32 leads by 0.2"
    yield "Quantizer", "Error", "Divergence", *classes, "Cosine: mean · worst"
    for title, case in load("calibration").items():
        counts = ("{} of {}".format(*case[key]) for key in ("same_top", "same_clear_top"))
        cosines = [f"{case[key]:.4f}" for key in ("mean_cosine", "worst_cosine") if key in case]
        errors = f"{case['error']:.1%}", f"{case['divergence']:.3f}"
        yield title, *errors, *counts, " · ".join(cosines)


def operators() -> Rows:
    yield "Case", "ms", "Peer", "Ratio"
    for title, case in load("operators").items():
        ceiling = case["peer"] == "memcpy"  # which is no rival
        ratio = f"{case['ratio']:.0%}" if ceiling else _ratio(case)
        yield title, f"{case['ms']:.1f}", case["peer"], ratio


def wire() -> Rows:
    yield "Case", "Server", "Requests a second", "One client, µs", "Our ratio"
    for title, case in load("wire").items():
        ours = case["servers"]["gemmserve"]["per_second"]
        for name, figures in case["servers"].items():
            rate, first = figures["per_second"], name == "gemmserve"
            ratio = "" if first else _times(ours / rate)
            yield title * first, name, f"{rate:,.0f}", f"{figures['alone_us']:,.0f}", ratio


def gpu() -> Rows:
    yield "Case", "µs", "TOP/s", "Over the peers"
    for title, case in load("gpu").items():
        time = f"{case['us']:.1f}"
        if "with_transfers_us" in case:
            time += f"; {case['with_transfers_us']:.0f} with transfers"
        peers = "; ".join(
            f"{_times(us / case['us'])} {name}" for name, us in case["peers_us"].items()
        )
        yield title, time, f"{case['operations'] / case['us'] / 1e6:,.0f}", peers


TABLES: dict[str, Callable[[], Rows]] = {
    table.__name__: table
    for table in (
        text,
        text_peers,
        images,
        image_fidelity,
        int8,
        other_weights,
        rules,
        threads,
        float32,
        models,
        everyday,
        quantizer,
        operators,
        wire,
        gpu,
    )
}


def markdown(name: str) -> str:
    heading, *rows = (list(row) for row in TABLES[name]())
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))
