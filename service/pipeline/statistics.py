"""Triton's statistics extension, which perf_analyzer reads."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from gemmserve.engine.runtime.job import Job
from gemmserve.service.wire.inference_protocol import VERSION

_MODELS_COUNTED = 4096


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    samples: int = 0
    executions: float = 0.0
    last: float = 0.0
    # Seconds
    total: float = 0.0
    queue: float = 0.0
    run: float = 0.0


class Statistics:
    """Of each model's successful requests in that protocol. Only the event loop touches it."""

    def __init__(self) -> None:
        self._counts: dict[str, _Counts] = {}

    def add(self, model: str, job: Job, seconds: float) -> None:
        if (counts := self._counts.get(model)) is None:
            if len(self._counts) == _MODELS_COUNTED:
                del self._counts[next(iter(self._counts))]
            counts = self._counts[model] = _Counts()
        counts.requests += 1
        counts.samples += job.plan.rows
        counts.executions += job.executions
        counts.last = time.time()
        counts.total += seconds
        counts.queue += job.queue
        counts.run += job.run

    def describe(self, model: str) -> dict[str, Any]:
        counts = self._counts.get(model, _Counts())
        seconds = {
            "success": counts.total,
            "queue": counts.queue,
            # Decoding, preparing, transfers and encoding.
            "compute_input": max(counts.total - counts.queue - counts.run, 0.0),
            "compute_infer": counts.run,
            "compute_output": 0.0,
        }
        stages = {
            key: {"count": counts.requests, "ns": round(s * 1e9)} for key, s in seconds.items()
        }
        unused = {stage: {"count": 0, "ns": 0} for stage in ("fail", "cache_hit", "cache_miss")}
        return {
            "name": model,
            "version": VERSION,
            "last_inference": round(counts.last * 1000),
            "inference_count": counts.samples,
            "execution_count": round(counts.executions),
            "inference_stats": stages | unused,
            "batch_stats": [],
        }
