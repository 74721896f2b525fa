"""Prometheus metrics. No label ever holds a shape, a name or a path, so their number is bounded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemmserve.engine.core import Core
from gemmserve.engine.devices.queue import DeviceQueue
from gemmserve.service.admission import Budget

STAGES = ("decode", "queue", "prepare", "transfer", "run", "encode")
_BUCKETS = [step * 10.0**power for power in range(-5, 2) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, core: Core, budget: Budget) -> None:
        self._core = core
        self._budget = budget
        self.registry = CollectorRegistry()
        requests = Counter(
            "gemmserve_requests",
            "Requests, by HTTP status.",
            ["operator", "device", "code"],
            registry=self.registry,
        )
        seconds = Histogram(
            "gemmserve_request_seconds",
            "Time in each stage of a successful request, and in total.",
            ["operator", "stage"],
            buckets=[float(f"{bound:.2g}") for bound in _BUCKETS],
            registry=self.registry,
        )
        self._requests = cache(requests.labels)
        self._stages = cache(lambda name: [seconds.labels(name, s) for s in (*STAGES, "total")])
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, operator: str, device: str, status: int) -> None:
        self._requests(operator, device, status).inc()

    def observe(self, operator: str, seconds: tuple[float, ...]) -> None:
        """`seconds` has an entry for each of STAGES."""
        for histogram, value in zip(self._stages(operator), (*seconds, sum(seconds)), strict=True):
            histogram.observe(value)

    def collect(self) -> Iterator[Metric]:
        """What the engine keeps count of anyway."""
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
