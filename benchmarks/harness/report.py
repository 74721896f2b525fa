"""Results as a table, printed a row at a time, and as records to save."""

from __future__ import annotations

from benchmarks.harness.results import Result, Score, mean_ratio

_SAVED = ("suite", "dtype", "shape", "ratio", "target", "rules")
_ROW = "{:<24} {:>9} {:>7} {:>7}  {:<24} {:>6} {:<10} {:<36} {}"


def heading(title: str) -> str:
    columns = "µs", "GOP/s", "of peak", "best exact peer", "ratio", "target"
    return "\n" + _ROW.format(title, *columns, "best inexact peer", "kernel")


def row(result: Result) -> str:
    def speed(score: Score) -> str:
        return f"{result.gops(score):6.1f} {score.name}"

    exact, inexact, ratio = result.best_exact, result.best_inexact, result.ratio
    missed = ratio and result.target and ratio < result.target
    return _ROW.format(
        result.shape,
        f"{result.ours.seconds * 1e6:.1f}",
        f"{result.gops(result.ours):.1f}",
        f"{result.gops(result.ours) / result.peak:.0%}" if result.peak else "",
        speed(exact) if exact else "",
        "WRONG" if result.ours.wrong else f"{ratio:.2f}" if ratio else "",
        f"{result.target:.2f}{' miss' if missed else ''}" if result.target else "",
        f"{speed(inexact)}, {inexact.wrong:.1%} wrong" if inexact else "",
        result.ours.kernel,
    )


def every_contender(result: Result) -> str:
    rules = "".join(f"  {rule} {factor - 1:+.0%}" for rule, factor in result.rules.items())
    return (rules and rules + "\n") + "\n".join(
        f"  {peer.name:<22} {peer.seconds * 1e6:9.1f} {result.gops(peer):7.1f}  "
        f"{peer.wrong:6.1%} wrong  {peer.kernel}"
        for peer in sorted(result.peers, key=lambda peer: peer.seconds)
    )


def footing(results: list[Result]) -> str:
    mean = mean_ratio(results)
    return _ROW.format("geometric mean", "", "", "", "", f"{mean:.2f}" if mean else "", "", "", "")


def record(result: Result) -> dict[str, object]:
    gops, exact, inexact = result.gops(result.ours), result.best_exact, result.best_inexact
    return {
        **{name: getattr(result, name) for name in _SAVED},
        "us": result.ours.seconds * 1e6,
        "gops": gops,
        "of_peak": result.peak and gops / result.peak,
        "kernel": result.ours.kernel,
        "right": not result.ours.wrong,
        "best_exact": exact and exact.name,
        "best_inexact": inexact and inexact.name,
        "peers": {peer.name: [peer.seconds * 1e6, peer.wrong] for peer in result.peers},
    }
