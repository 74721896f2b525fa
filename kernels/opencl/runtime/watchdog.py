"""Waiting for kernels, but not for ever. A driver's own wait could not be given up."""

from __future__ import annotations

import time

import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError
from gemmserve.kernels.opencl.runtime import commands

GRACE_SECONDS = 30.0  # for other processes that share the device
# Spinning answers soonest, so only longer waits are slept through.
_SPIN_SECONDS = 1e-3
_TIMES_AS_LONG = 20
_SECONDS_AT_ONCE = 0.05  # between them, Python can act on Ctrl-C


class HangError(DeviceFaultError):
    pass


class Watchdog:
    """Of one device. A run may have to wait for all others that are under way."""

    def __init__(self, spins: bool) -> None:
        self._spins = spins
        self._allowances: list[float] = []

    def wait(self, event: cl.Event, usual: float | None, at_most: float) -> None:
        """For the end of a flushed run, which took `usual` seconds last time if there was one."""
        self._allowances.append(seconds := at_most if usual is None else _TIMES_AS_LONG * usual)
        try:
            self._poll(event, self._spins and (usual is None or usual < _SPIN_SECONDS))
        finally:
            self._allowances.remove(seconds)

    def _poll(self, event: cl.Event, spins: bool) -> None:
        start, waited, limit = time.perf_counter(), 0.0, 0.0
        spin_limit = 2 * _SPIN_SECONDS * spins
        while not commands.has_ended(event, waited, spin_limit, waited + _SECONDS_AT_ONCE):
            waited = time.perf_counter() - start
            if waited > (limit := max(limit, GRACE_SECONDS + sum(self._allowances))):
                raise HangError(f"a kernel has not ended after {waited:.0f} s")
