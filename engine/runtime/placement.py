"""Which device a job should finish on first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import GemmserveError, invalid, shorten, suggest
from gemmserve.engine.runtime.forecast import Forecast
from gemmserve.engine.runtime.queue import DeviceQueue

_CLOSE_CALL = 2.0  # a forecast within this factor of the best may well be the better one
_CORES_PRICE = 32  # seconds of a GPU's queue that are worth waiting, to spare the CPU one second
_RETRY_EVERY = 128  # runs after which the runner-up of a close call is tried again


def eligible(queues: Sequence[DeviceQueue], wanted: str, no_opencl: str) -> list[DeviceQueue]:
    """The devices that a request's `device` field allows, up or not."""
    named = [queue for queue in queues if queue.device.answers_to(wanted)]
    if named:
        return named
    if wanted == "opencl":
        raise invalid("device", f"is opencl, but there is no such device. {no_opencl}")
    names = dict.fromkeys(["auto", "cpu", "opencl", *(queue.device.id for queue in queues)])
    raise invalid("device", f"is {shorten(wanted, 24)!r}; {suggest(wanted, names)}")


def choose(
    candidates: Sequence[DeviceQueue], plan: Plan, uses: int = 1, handover: float = 0.0
) -> DeviceQueue:
    """`uses` counts the requests that the plan's program has had.

    `handover` is what it costs to reach any device but the CPU from the caller's thread.
    """
    forecasts = [(queue, queue.device.forecast(plan)) for queue in candidates if queue.device.up]
    able = [pair for pair in forecasts if pair[1].refusal is None]
    if len(able) == 1:
        return able[0][0]
    if not able:
        raise _why_none(candidates, plan)
    options: list[tuple[float, DeviceQueue, Forecast]] = []
    cutoff = math.inf  # a device that is slower even when idle is not weighed, to save time
    for queue, forecast in able:
        seconds = forecast.seconds(plan.fill)
        if seconds < cutoff and queue.has_room(seconds):
            finish = _seconds_to_finish(queue, forecast, plan, uses, handover)
            if queue.device.kind == "cpu":
                finish += _price_of_cores(seconds, able, plan)
            options.append((finish, queue, forecast))
            cutoff = min(cutoff, _CLOSE_CALL * finish)
    if len(options) == 1:
        return options[0][1]
    options = options or [(_seconds_to_finish(*pair, plan, uses, handover), *pair) for pair in able]
    options.sort(key=itemgetter(0))
    (soonest, best, best_forecast), (later, second, second_forecast) = options[:2]
    # Measured rates only go so far, so close calls are settled by trying. That needs both to be
    # idle: a forecast learns only from a run by itself, and any long wait makes a call look close.
    is_due = not second_forecast.trusted or uses % _RETRY_EVERY == 0
    can_try = best_forecast.trusted and not (best.wait or second.wait)
    return second if later < _CLOSE_CALL * soonest and is_due and can_try else best


def _seconds_to_finish(
    queue: DeviceQueue, forecast: Forecast, plan: Plan, uses: int, handover: float
) -> float:
    device = queue.device
    seconds = queue.wait + forecast.seconds(plan.fill) + handover * (device.kind != "cpu")
    if device.pool.peek(plan.serial) is None and not device.has_weights(plan):
        # A form that has come n times is expected n more, and shares the cost among them.
        seconds += forecast.prepare / max(uses, 1)
    return seconds


def _price_of_cores(seconds: float, able: list[tuple[DeviceQueue, Forecast]], plan: Plan) -> float:
    """Keeps a job that takes the CPU these seconds from fleeing a quicker GPU's short queue.

    It would take the cores that read and decode requests, and so starve that GPU.
    """
    prices = (
        min(queue.wait, _CORES_PRICE * max(seconds - forecast.seconds(plan.fill), 0))
        for queue, forecast in able
        if queue.device.kind != "cpu"
    )
    return min(prices, default=0.0)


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
