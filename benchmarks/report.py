"""Results as a table, printed a row at a time, and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.results import Result, Score, mean_ratio

_ROW = "{:<24} {:>9} {:>7}  {:<24} {:>6} {:<10} {:<36} {}"


def heading(title: str) -> str:
    columns = ("µs", "GOP/s", "best exact peer", "ratio", "target", "best inexact peer", "kernel")
    return "\n" + _ROW.format(title, *columns)


def row(result: Result) -> str:
    def speed(score: Score) -> str:
        return f"{result.gops(score):6.1f} {score.name}"

    exact, inexact, ratio = result.best_exact, result.best_inexact, result.ratio
    missed = ratio and result.target and ratio < result.target
    return _ROW.format(
        result.shape,
        f"{result.ours.seconds * 1e6:.1f}",
        f"{result.gops(result.ours):.1f}",
        speed(exact) if exact else "",
        "WRONG" if result.ours.wrong else f"{ratio:.2f}" if ratio else "",
        f"{result.target:.2f}{' miss' if missed else ''}" if result.target else "",
        f"{speed(inexact)}, {inexact.wrong:.1%} wrong" if inexact else "",
        result.ours.kernel,
    )


def every_peer(result: Result) -> str:
    return "\n".join(
        f"  {peer.name:<22} {peer.seconds * 1e6:9.1f} {result.gops(peer):7.1f}  "
        f"{peer.wrong:6.1%} wrong  {peer.kernel}"
        for peer in sorted(result.peers, key=lambda peer: peer.seconds)
    )


def footing(results: list[Result]) -> str:
    mean = mean_ratio(results)
    return _ROW.format("geometric mean", "", "", "", f"{mean:.2f}" if mean else "", "", "", "")


def save(path: Path, setup: dict[str, object], results: list[Result]) -> None:
    cases = [asdict(result) | {"ratio": result.ratio} for result in results]
    path.write_text(json.dumps(setup | {"cases": cases}, indent=1) + "\n")
