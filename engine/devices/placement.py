"""Which device a job should finish on first."""

from __future__ import annotations

from collections.abc import Sequence

from gemmserve.engine.devices.queue import DeviceQueue
from gemmserve.engine.errors import GemmserveError, invalid, shorten, suggest
from gemmserve.engine.plan import Plan

_CLOSE_CALL = 2.0  # a forecast within this factor of the best may well be the better one
_SECOND_LOOK = 128  # runs after which the runner-up of a close call is tried again


def eligible(queues: Sequence[DeviceQueue], wanted: str, no_opencl: str) -> list[DeviceQueue]:
    """The devices that a request's `device` field allows, up or not."""
    named = [q for q in queues if wanted in ("auto", q.device.kind, q.device.id)]
    if named:
        return named
    if wanted == "opencl":
        raise invalid("device", f"is opencl, but there is no such device. {no_opencl}")
    names = dict.fromkeys(["auto", "cpu", "opencl", *(queue.device.id for queue in queues)])
    raise invalid("device", f"is {shorten(wanted, 24)!r}; {suggest(wanted, names)}")


def choose(candidates: Sequence[DeviceQueue], plan: Plan, handover: float = 0.0) -> DeviceQueue:
    """`handover` is what it costs to reach any device but the CPU from the caller's thread."""
    able = [q for q in candidates if q.device.up and q.device.forecast(plan).refusal is None]
    if len(able) == 1:
        return able[0]
    if not able:
        raise _why_none(candidates, plan)
    able = [q for q in able if q.has_room(q.device.forecast(plan).seconds)] or able
    ranked = sorted((_finish(queue, plan, handover), i) for i, queue in enumerate(able))
    (soonest, best), *others = ranked
    # Measured rates only go so far, so close calls are settled by trying.
    if others and others[0][0] < _CLOSE_CALL * soonest:
        rival = able[others[0][1]]
        known = able[best].device.forecast(plan).trusted
        if known and (not rival.device.forecast(plan).trusted or plan.uses % _SECOND_LOOK == 0):
            return rival
    return able[best]


def _finish(queue: DeviceQueue, plan: Plan, handover: float) -> float:
    device = queue.device
    forecast = device.forecast(plan)
    seconds = queue.wait + forecast.seconds + (0.0 if device.kind == "cpu" else handover)
    if device.pool.peek(plan.serial) is None and not device.has_weights(plan):
        # A form that has come n times is expected n more, and shares the cost among them.
        seconds += forecast.prepare / max(plan.uses, 1)
    return seconds


def _why_none(candidates: Sequence[DeviceQueue], plan: Plan) -> GemmserveError:
    device = min((queue.device for queue in candidates), key=lambda device: device.up)
    if device.up:
        refusal = device.forecast(plan).refusal
        return invalid("device", f"{device.id} cannot run this: {refusal}; use auto or cpu")
    return GemmserveError(
        f"{device.id} is down: {device.problem}; retry later, or use device auto",
        "device_down",
        "device",
    )
