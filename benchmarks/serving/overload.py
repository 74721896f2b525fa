"""Far more clients than a server can serve, and short requests among long ones."""

from __future__ import annotations

import asyncio
import os
import random
import resource
import statistics
import time
from collections import Counter
from typing import Annotated, NamedTuple

import numpy as np
import typer
import uvloop

from benchmarks.harness.server import CLIENT_CORE, SERVER_CORE, Server, server
from benchmarks.serving.probes import probing
from benchmarks.serving.raw_http import Connection, binary_request

_PEAK_CLIENTS = 8  # enough to keep the server busy, and too few to be refused
_DEPTH, _COLUMNS = 1024, 32768  # of the int8 weights; the job's length sets its rows
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds that `Client` adds to `Retry-After`
_LEAST_KEPT, _SLOWEST_PROBE = 0.75, 500  # the targets: a share of the peak, and milliseconds


class _Phase(NamedTuple):
    answered: float  # requests a second
    refused: float
    health: float  # milliseconds of the slowest probe


def overload(
    queue: Annotated[int, typer.Option(help="The server's --max-queue.")] = 256,
    factor: Annotated[int, typer.Option(help="Clients for each place in the queue.")] = 10,
    job: Annotated[float, typer.Option(help="Milliseconds that one request computes.")] = 10,
    seconds: Annotated[float, typer.Option(help="Of the overload; each peak takes a sixth.")] = 30,
    arrival: Annotated[float, typer.Option(help="Seconds over which the crowd connects.")] = 0,
) -> None:
    """Throughput and health on one core, under a crowd of clients that honour Retry-After."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with server(f"--max-queue={queue}", core=SERVER_CORE) as served:
        os.sched_setaffinity(0, [CLIENT_CORE])
        request = _request_of(served, job)
        # The overload lies between two peaks, because a machine's speed drifts.
        before = _phase(served, request, _PEAK_CLIENTS, 0, seconds / 6)
        over = _phase(served, request, factor * queue, arrival, seconds)
        after = _phase(served, request, _PEAK_CLIENTS, 0, seconds / 6)
        memory = served.memory("VmHWM")
    peak = (before.answered + after.answered) / 2
    print(
        f"peak {peak:.1f}/s ({before.answered:.1f}, {after.answered:.1f}); {factor * queue} "
        f"clients: {over.answered:.1f}/s, {over.answered / peak:.0%} of it; {over.refused:.0f} "
        f"refusals/s; health within {over.health:.0f} ms; {memory:.0f} MiB"
    )
    if over.answered < _LEAST_KEPT * peak or over.health > _SLOWEST_PROBE:
        raise SystemExit(f"The targets are {_LEAST_KEPT:.0%} and {_SLOWEST_PROBE} ms.")


def _request_of(served: Server, milliseconds: float) -> bytes:
    def with_rows(rows: int) -> bytes:
        a = np.ones((rows, _DEPTH), np.uint8)
        return binary_request("gemm", {"a": a, "b": "w", "top_k": 1})

    served.client.weights.put("w", np.ones((_DEPTH, _COLUMNS), np.int8))
    [times] = uvloop.run(_latencies(served, [with_rows(64)], 0.7))
    return with_rows(max(1, round(64 * milliseconds / statistics.median(times))))


def _phase(served: Server, request: bytes, clients: int, arrival: float, seconds: float) -> _Phase:
    """Throughput counts from a second after all have arrived. Health counts throughout."""
    statuses = Counter[int]()

    async def keep_asking() -> None:
        connection, pause = Connection(served), _FIRST_PAUSE
        await asyncio.sleep(random.uniform(0, arrival))
        try:
            while True:
                answer = await connection.ask(request)
                statuses[answer.status] += 1
                if answer.status == 200:
                    pause = _FIRST_PAUSE
                else:
                    asked = answer.number(b"retry-after") * random.uniform(1, 2)
                    await asyncio.sleep(asked + random.uniform(0, pause))
                    pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            connection.close()

    async def count() -> Counter[int]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking()) for _ in range(clients)]
            await asyncio.sleep(arrival + 1)
            before = statuses.copy()
            await asyncio.sleep(seconds)
            for task in tasks:
                task.cancel()
            return statuses - before

    with probing(served) as health:
        counted = uvloop.run(count())
    if statuses.keys() - {200, 503}:
        raise SystemExit(f"Some requests got neither 200 nor 503 (0 is a cut): {dict(statuses)}")
    return _Phase(counted[200] / seconds, counted[503] / seconds, max(health))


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


async def _latencies(served: Server, requests: list[bytes], seconds: float) -> list[list[float]]:
    """Each is repeated by a client of its own. In milliseconds."""
    end = time.perf_counter() + seconds

    async def repeat(request: bytes) -> list[float]:
        connection, milliseconds = Connection(served), []
        while (start := time.perf_counter()) < end:
            answer = await connection.ask(request)
            assert answer.status == 200, answer
            milliseconds.append((time.perf_counter() - start) * 1000)
        connection.close()
        return milliseconds

    return await asyncio.gather(*map(repeat, requests))
