"""Prometheus metrics. No label holds what a request says, so their number is bounded."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gemmserve.engine.api.core import Core
from gemmserve.engine.runtime.queue import DeviceQueue
from gemmserve.service.pipeline.call import STAGES, Call
from gemmserve.service.pipeline.memory import Budget

_BOUNDS = [*(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)), math.inf]
_STAGES = (*STAGES, "total")


def _labels(*values: object) -> list[str]:
    """The last is `model`, which only requests for a text model have."""
    return [str(value) for value in values if value != ""]


class _StageHistograms:
    """The library's own take locks, and seven of them would cost a tenth of a small request."""

    def __init__(self) -> None:
        self._counts = [[0] * len(_BOUNDS) for _ in _STAGES]
        self._sums = [0.0] * len(_STAGES)

    def observe(self, seconds: list[float]) -> None:
        for stage, value in enumerate((*seconds, sum(seconds))):
            self._counts[stage][bisect_left(_BOUNDS, value)] += 1
            self._sums[stage] += value

    def add_to(self, family: HistogramMetricFamily, operator: str, model: str) -> None:
        bounds = [floatToGoString(bound) for bound in _BOUNDS]  # type: ignore[no-untyped-call]
        for stage, counts, total in zip(_STAGES, self._counts, self._sums, strict=True):
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric(_labels(operator, stage, model), buckets, total)


class Metrics(Collector):
    """Only the event loop touches it, so it needs no locks."""

    def __init__(self, core: Core, budget: Budget) -> None:
        self._core = core
        self._budget = budget
        self.registry = CollectorRegistry()
        self._requests: Counter[tuple[str, str, int, str]] = Counter()
        self._tokens: Counter[str] = Counter()
        self._seconds: defaultdict[tuple[str, str], _StageHistograms] = defaultdict(
            _StageHistograms
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, call: Call, status: int) -> None:
        if call.label:
            self._requests[call.label, call.device, status, call.model] += 1
            if call.kernel:
                self._seconds[call.label, call.model].observe(call.seconds)
                if call.tokens:
                    self._tokens[call.model] += call.tokens

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "gemmserve_requests",
            "Requests, by HTTP status.",
            labels=["operator", "device", "code", "model"],
        )
        for labels, count in self._requests.items():
            requests.add_metric(_labels(*labels), count)
        yield requests
        seconds = HistogramMetricFamily(
            "gemmserve_request_seconds",
            "Time in each stage of a successful request, and in total.",
            labels=["operator", "stage", "model"],
        )
        for names, histograms in self._seconds.items():
            histograms.add_to(seconds, *names)
        yield seconds
        tokens = CounterMetricFamily("gemmserve_tokens", "Tokens that were run.", labels=["model"])
        for model, count in self._tokens.items():
            tokens.add_metric([model], count)
        yield tokens
        yield from self._engine_metrics()

    def _engine_metrics(self) -> Iterator[Metric]:
        queues = self._core.manager.queues
        for kind, name, meaning, read in _PER_DEVICE:
            family = kind(f"gemmserve_{name}", meaning, labels=["device"])
            for queue in queues:
                family.add_metric([queue.device.id], read(queue))
            yield family
        pools = [queue.device.pool for queue in queues]
        lookups = CounterMetricFamily(
            "gemmserve_pool_lookups", "Lookups of configured functions.", labels=["result"]
        )
        lookups.add_metric(["hit"], sum(pool.hits for pool in pools))
        lookups.add_metric(["miss"], sum(pool.misses for pool in pools))
        yield lookups
        evictions = sum(pool.evictions for pool in pools)
        yield CounterMetricFamily("gemmserve_pool_evictions", "Functions evicted.", evictions)
        yield GaugeMetricFamily(
            "gemmserve_in_flight_bytes", "Held by requests in progress.", self._budget.reserved
        )
        store_up = not self._core.store.problem
        yield GaugeMetricFamily("gemmserve_store_up", "1 if the store answers.", store_up)
        writable = self._core.store.state == "up"
        yield GaugeMetricFamily("gemmserve_store_writable", "1 if it takes uploads.", writable)


_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_PER_DEVICE: list[tuple[_Family, str, str, Callable[[DeviceQueue], float]]] = [
    (CounterMetricFamily, "operations", "Arithmetic done.", lambda q: q.device.operations),
    (GaugeMetricFamily, "queue_depth", "Requests waiting.", len),
    (GaugeMetricFamily, "device_up", "1 if the device takes work.", lambda q: q.device.up),
    (
        GaugeMetricFamily,
        "pool_bytes",
        "Functions and weights held.",
        lambda q: q.device.pool.nbytes,
    ),
]
