"""Times GEMM and convolution beside every installed peer, and checks everyone's answers."""

from __future__ import annotations

import argparse
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import report, saved, x86
from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import Problem, float_problem, quantized_problem
from benchmarks.harness.results import Result, Score
from benchmarks.harness.shapes import Shape
from benchmarks.harness.timing import best_turns, paired_ratio, take_turns
from benchmarks.kernels import ours
from benchmarks.kernels.exactness import RULES, Judge
from benchmarks.kernels.suites import SUITES, target
from benchmarks.peers import LIBRARIES, PEERS, caps
from benchmarks.peers.libraries import restart_with, set_up
from gemmserve.kernels.cpu import available_isas


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", help="only the shapes that match a pattern, such as k3s1 or ^128x")
    add("--suite", nargs="+", choices=SUITES, default=["core"])
    add("--dtype", nargs="+", choices=PEERS, default=["int8", "float32"])
    add("--weights", choices=["gaussian", "uniform"], default="gaussian", help="of int8 cases")
    add("--threads", type=int, default=1)
    isas = available_isas()
    add("--isa", choices=isas, default=isas[0], help="caps us, and the peers that allow it")
    add("--peers", default="", metavar="PATTERN", help="only the peers that match")
    add("--rounds", type=int, default=15, help="turns for each contender, at the least")
    add("--verbose", action="store_true", help="show every peer and rounding rule")
    add("--json", type=Path, metavar="FILE", help="save every figure")
    return parser.parse_args(arguments)


def build_peers(
    problem: Problem, dtype: str, libraries: dict[str, str], options: argparse.Namespace
) -> dict[str, Contender]:
    built = {}
    for name, peer in PEERS[dtype].items():
        if LIBRARIES[peer.module] in libraries and re.search(options.peers, name):
            try:
                built[name] = peer.build(problem, options.threads)
            except UnsupportedError:
                pass
            except Exception as error:  # one peer's fault should not cost the whole table
                print(f"{name} failed on {problem.shape}: {error!r:.300}")
    return built


def measure(
    suite: str, dtype: str, shape: Shape, libraries: dict[str, str], options: argparse.Namespace
) -> Result:
    offsets = SUITES[suite].offsets
    if dtype == "int8":
        problem = quantized_problem(shape, offsets, options.weights)
    else:
        problem = float_problem(shape, offsets)
    judge = Judge(problem)
    peers = build_peers(problem, dtype, libraries, options)
    with ExitStack() as stack:
        by_rule = {
            rule: stack.enter_context(ours.contender(problem, options.threads, options.isa, rule))
            for rule in (RULES if problem.quantized and options.threads == 1 else RULES[:1])
        }
        calls = {name: contender.run for name, contender in (by_rule | peers).items()}
        if peak_loop := x86.peak_loop(dtype, options.isa):
            calls["peak"] = peak_loop
        turns = take_turns(calls, options.rounds, options.threads)
        wrong = max(judge.of_ours(us.output(), rule) for rule, us in by_rule.items())
    seconds = best_turns(turns)
    our_score = Score("gemmserve", seconds[RULES[0]], wrong, by_rule[RULES[0]].kernel)
    rules = {rule: paired_ratio(turns[rule], turns[RULES[0]]) for rule in list(by_rule)[1:]}
    scores = [
        Score(name, seconds[name], judge.of_peer(peer.output()), peer.kernel)
        for name, peer in peers.items()
    ]
    goal = target(shape, dtype, options.weights, options.isa, options.threads)
    peak = options.threads * peak_loop() / seconds["peak"] / 1e9 if peak_loop else None
    operations = problem.operations
    return Result(suite, dtype, str(shape), operations, goal, our_score, scores, peak, rules)


def run(options: argparse.Namespace) -> list[Result]:
    setup = set_up(options.isa, threads=options.threads, weights=options.weights)
    results: list[Result] = []
    for suite in options.suite:
        shapes = [s for s in SUITES[suite].shapes if re.search("|".join(options.shapes), str(s))]
        for dtype in options.dtype if shapes else ():
            print(report.heading(f"{suite}, {dtype}"))
            for shape in shapes:
                results.append(measure(suite, dtype, shape, setup["libraries"], options))
                print(report.row(results[-1]), flush=True)
                if options.verbose:
                    print(report.every_contender(results[-1]))
            print(report.footing(results[-len(shapes) :]))
    if options.json:
        saved.write(options.json, setup, map(report.record, results))
    return results


def main() -> None:
    options = parse(sys.argv[1:])
    # Without this, OpenBLAS's workers would spin after each reference product.
    needed = {"OPENBLAS_NUM_THREADS": str(options.threads)}
    if options.isa != available_isas()[0]:
        needed |= caps.environment(options.isa)
    restart_with(needed)
    results = run(options)
    if not results:
        sys.exit(f"No shape in {', '.join(options.suite)} matches {' or '.join(options.shapes)}.")
    if any(result.ours.wrong for result in results):
        sys.exit("gemmserve gave a wrong answer.")
