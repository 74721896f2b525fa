"""Ten times the work that a server can do, and short requests among long ones."""

from __future__ import annotations

import asyncio
import os
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
import uvloop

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
_MOST_LINES = 12_000  # Linux is slow to find a port once half of its 28,000 are taken
_MOST_BYTES = 1 << 30  # of waiting requests; at about twice that, Linux stalls all its sockets
# M, K and N of an int8 product, and whether requests arrive by the clock or from waiting clients.
_LOADS = {
    "long": (128, 1024, 65536, True),
    "short": (256, 1024, 4096, True),
    "medium": (32, 1024, 2048, True),
    "large-body": (1024, 1024, 256, True),
    "tiny": (1, 64, 64, False),
}


class _Phase(NamedTuple):
    offered: float  # requests sent in a second
    useful: float  # answers a second
    refused: float
    loop: float  # the share of the core that was not left to the kernels' threads
    health: float  # milliseconds of the slowest probe on a new connection
    kept_health: float  # and on one that is kept alive


def overload(
    loads: Annotated[list[str] | None, typer.Argument()] = None,
    seconds: float = 5,
    rounds: int = 3,
    onset: Annotated[float, typer.Option(help="Seconds for the queues to fill, uncounted.")] = 4,
) -> None:
    """Useful throughput, refusals, memory and health at ten times capacity, on one core."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    for name in loads or _LOADS:
        m, k, n, by_clock = _LOADS[name]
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
    peaks, overloads = [_phase(served, request, _CLIENTS, None, _WARMING, seconds)], []
    for _ in range(rounds):
        clients, rate = (0, 10 * peaks[-1].useful) if by_clock else (10 * _CLIENTS, None)
        overloads.append(_phase(served, request, clients, rate, onset, seconds))
        time.sleep(_CALM)
        peaks.append(_phase(served, request, _CLIENTS, None, _WARMING, seconds))
    around = [_mean(pair) for pair in pairwise(peaks)]
    peak, over = _mean(around), _mean(overloads)
    each = (f"{one.useful / by.useful:.0%}" for one, by in zip(overloads, around, strict=True))
    return (
        f"peak {peak.useful:.1f}/s; offered {over.offered:.0f}/s, "
        f"{over.offered / peak.useful:.1f}×; overloaded {over.useful:.1f}/s, "
        f"{over.useful / peak.useful:.0%} ({', '.join(each)}); {over.refused:.0f} refusals/s; "
        f"the event loop takes {peak.loop:.1%} of the core, then {over.loop:.1%}; health within "
        f"{max(one.health for one in overloads):.0f} ms, or kept alive "
        f"{max(one.kept_health for one in overloads):.0f} ms; {memory(served, 'VmHWM'):.0f} MiB"
    )


def _phase(
    served: Served, request: bytes, clients: int, rate: float | None, onset: float, seconds: float
) -> _Phase:
    """Health counts from the very start."""

    async def loop_share() -> float:
        schedule = Path(f"/proc/{pid_of(served)}/schedstat")  # of its main thread
        await asyncio.sleep(onset)
        before = int(schedule.read_text().split()[0])
        await asyncio.sleep(seconds)
        return (int(schedule.read_text().split()[0]) - before) / 1e9 / seconds

    async def both() -> tuple[tuple[int, dict[int, list[float]]], float]:
        load = _load(served, request, clients, rate, onset, seconds)
        return await asyncio.gather(load, loop_share())

    with probing(served) as health, probing(served, keep_alive=True) as kept:
        (sent, answers), share = uvloop.run(both())
    if answers.keys() - {200, 503}:
        raise SystemExit(f"unexpected answers: {answers.keys()}")
    first, *_, last = answers[200]  # so that no request straddles an end of the time
    useful = (len(answers[200]) - 1) / (last - first)
    return _Phase(
        sent / seconds, useful, len(answers[503]) / seconds, share, max(health), max(kept)
    )


def _mean(phases: Sequence[_Phase]) -> _Phase:
    return _Phase(*np.mean(phases, axis=0))


async def _load(
    served: Served, request: bytes, clients: int, rate: float | None, onset: float, seconds: float
) -> tuple[int, dict[int, list[float]]]:
    """The number of requests sent after the onset, and the times of the answers, by their status.

    Nobody heeds Retry-After. Each client asks again at once, and others arrive at a `rate`,
    unless too many are waiting already.
    """
    answers: dict[int, list[float]] = defaultdict(list)
    start = time.perf_counter()
    lines: list[Line] = []
    idle: list[Line] = []
    sent = arrivals = 0

    async def connect() -> Line:
        lines.append(line := await Line.to(served))
        return line

    async def ask(line: Line) -> None:
        nonlocal sent
        sent += time.perf_counter() > start + onset
        status, answer = await line.ask(request)
        if (now := time.perf_counter()) > start + onset:
            answers[status if status != 503 or b"retry-after" in answer else -503].append(now)

    async def keep_asking() -> None:
        line = await connect()
        while not line.transport.is_closing():
            await ask(line)

    async def ask_once() -> None:
        await ask(line := idle.pop() if idle else await connect())
        idle.append(line)

    tasks = {asyncio.create_task(keep_asking()) for _ in range(clients)}
    while (now := time.perf_counter() - start) < onset + seconds:
        while rate and arrivals < now * rate:
            arrivals += 1
            if len(tasks) < min(_MOST_LINES, _MOST_BYTES // len(request)):
                tasks.add(task := asyncio.create_task(ask_once()))
                task.add_done_callback(tasks.discard)
        await asyncio.sleep(0.002)
    for task in tasks:
        task.cancel()
    for line in lines:
        line.transport.abort()
    await asyncio.sleep(0.3)  # for the server to drop their work
    return sent, answers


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
