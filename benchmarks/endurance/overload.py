"""Ten times the work that a server can do, and short requests among long ones."""

from __future__ import annotations

import asyncio
import os
import resource
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
import uvloop

from benchmarks.endurance.crowd import crowd
from benchmarks.endurance.harness import (
    Line,
    binary_request,
    memory,
    pid_of,
    probing,
    server,
)
from tests.serving import Served

_CLIENTS = 64  # enough to reach the peak
_WARMING = 1.0  # seconds of each peak that are not counted
_CALM = 2.5  # seconds after an overload, in which the server lets go of the last refusals
_LOADS = {  # M, K and N of an int8 product
    "long": (128, 1024, 65536),
    "medium": (32, 1024, 32768),
    "short": (32, 1024, 2048),
    "tiny": (1, 64, 64),
    "large-body": (256, 1024, 4096),
    "largest-body": (1024, 1024, 256),
}


class _Phase(NamedTuple):
    offered: float  # requests sent in a second
    useful: float  # answers a second
    refused: float
    hold: float  # seconds of the slowest refusal
    loop: float  # the share of the core that was not left to the kernels' threads
    health: float  # milliseconds of the slowest probe on a new connection
    kept_health: float  # and on one that is kept alive


def overload(
    loads: Annotated[list[str] | None, typer.Argument()] = None,
    by_clock: Annotated[
        bool, typer.Option("--rate/--clients", help="Ten times the peak's rate, or its clients.")
    ] = True,
    seconds: float = 5,
    rounds: int = 3,
    onset: Annotated[float, typer.Option(help="Seconds for the queues to fill, uncounted.")] = 4,
) -> None:
    """Useful throughput, refusals, memory and health at ten times capacity, on one core."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    for name in loads or _LOADS:
        m, k, n = _LOADS[name]
        os.sched_setaffinity(0, [server_core])
        with server() as served:
            os.sched_setaffinity(0, [client_core])
            served.client.weights.put("w", np.ones((k, n), np.int8))
            request = binary_request("gemm", {"a": np.ones((m, k), np.uint8), "b": "w", "top_k": 1})
            print(
                f"{name}: {_compare(served, request, by_clock, onset, seconds, rounds)}", flush=True
            )


def _compare(
    served: Served, request: bytes, by_clock: bool, onset: float, seconds: float, rounds: int
) -> str:
    """Each overload lies between two peaks, because a machine's speed drifts."""
    peaks, overloads = [_phase(served, request, _CLIENTS, 0, _WARMING, seconds)], []
    for _ in range(rounds):
        clients, rate = (0, 10 * peaks[-1].useful) if by_clock else (10 * _CLIENTS, 0)
        overloads.append(_phase(served, request, clients, rate, onset, seconds))
        time.sleep(_CALM)
        peaks.append(_phase(served, request, _CLIENTS, 0, _WARMING, seconds))
    around = [_mean(pair) for pair in pairwise(peaks)]
    peak, over = _mean(around), _mean(overloads)
    each = (f"{one.useful / by.useful:.0%}" for one, by in zip(overloads, around, strict=True))
    return (
        f"peak {peak.useful:.1f}/s; offered {over.offered:.0f}/s, "
        f"{over.offered / peak.useful:.1f}×; overloaded {over.useful:.1f}/s, "
        f"{over.useful / peak.useful:.0%} ({', '.join(each)}); {over.refused:.0f} refusals/s, "
        f"within {max(one.hold for one in overloads):.1f} s; "
        f"the event loop takes {peak.loop:.1%} of the core, then {over.loop:.1%}; health within "
        f"{max(one.health for one in overloads):.0f} ms, or kept alive "
        f"{max(one.kept_health for one in overloads):.0f} ms; {memory(served, 'VmHWM'):.0f} MiB"
    )


def _phase(
    served: Served, request: bytes, clients: int, rate: float, onset: float, seconds: float
) -> _Phase:
    """Health counts from the very start."""
    schedule = Path(f"/proc/{pid_of(served)}/schedstat")  # of its main thread
    with (
        probing(served) as health,
        probing(served, keep_alive=True) as kept,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(crowd, served, request, clients, rate, onset, seconds)
        time.sleep(onset)
        before = int(schedule.read_text().split()[0])
        time.sleep(seconds)
        share = (int(schedule.read_text().split()[0]) - before) / 1e9 / seconds
        tally = running.result()
        time.sleep(0.3)  # for the server to drop their work
    # From answer to answer, so that no request straddles an end of the time.
    useful = (tally.useful - 1) / (tally.last_useful - tally.first_useful)
    offered, refused = tally.sent / seconds, tally.refused / seconds
    return _Phase(offered, useful, refused, tally.slowest_refusal, share, max(health), max(kept))


def _mean(phases: Sequence[_Phase]) -> _Phase:
    return _Phase(*np.mean(phases, axis=0))


def fairness(seconds: float = 5) -> None:
    """Short requests, one at a time, while long jobs hold every thread and more of them wait."""
    image = {"input": np.ones((1, 256, 256, 256), np.uint8), "weights": "filters", "layout": "NHWC"}
    rows = {"a": np.ones((16384, 1024), np.uint8), "b": "wide", "top_k": 1}
    short = binary_request("gemm", {"a": np.ones((16, 1024), np.uint8), "b": "wide", "top_k": 1})
    for name, long in (("gemm", rows), ("conv", image)):  # in slices, and in one piece
        with server() as served:
            served.client.weights.put("wide", np.ones((1024, 8192), np.int8))
            served.client.weights.put("filters", np.ones((16, 13, 13, 256), np.int8))
            [alone] = uvloop.run(_latencies(served, [short], 1))
            beside, *longs = uvloop.run(
                _latencies(served, [short, *[binary_request(name, long)] * 6], seconds)
            )
        print(
            f"beside {name} jobs that wait and run for {max(map(max, longs)):.0f} ms: median "
            f"{statistics.median(beside):.1f} ms, worst {max(beside):.0f} ms; alone "
            f"{statistics.median(alone):.1f} ms"
        )


async def _latencies(served: Served, requests: list[bytes], seconds: float) -> list[list[float]]:
    """Each is repeated by a client of its own. In milliseconds."""
    end = time.perf_counter() + seconds

    async def repeat(request: bytes) -> list[float]:
        line, milliseconds = await Line.to(served), []
        while (start := time.perf_counter()) < end:
            status, answer = await line.ask(request)
            assert status == 200, answer
            milliseconds.append((time.perf_counter() - start) * 1000)
        line.transport.abort()
        return milliseconds

    return await asyncio.gather(*map(repeat, requests))
