"""Waiting for kernels, but not for ever. A driver's own wait could not be given up."""

from __future__ import annotations

import ctypes
import time

import pyopencl as cl
from pyopencl import _cl

from gemmserve.kernels.backend import DeviceFaultError
from gemmserve.kernels.opencl.runtime.errors import error_for

GRACE_SECONDS = 30.0  # for other processes that share the device
# Spinning answers soonest, so only longer waits are slept through.
_SPIN_SECONDS = 1e-3
_TIMES_AS_LONG = 20

# Unlike pyopencl's, this call lets other threads run.
_get_event_info = ctypes.CDLL(_cl.__file__).clGetEventInfo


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
        """Sleeping makes it about 3% late."""
        status, start, limit = ctypes.c_int(), time.perf_counter(), 0.0
        query = (
            *(ctypes.c_void_p(event.int_ptr), cl.event_info.COMMAND_EXECUTION_STATUS),
            *(ctypes.c_size_t(ctypes.sizeof(status)), ctypes.byref(status), None),
        )
        while True:
            waited = time.perf_counter() - start
            if error := _get_event_info(*query) or min(status.value, 0):
                raise error_for(error, f"a kernel failed with status {error}")
            if status.value == cl.command_execution_status.COMPLETE:
                return
            if spins and waited < 2 * _SPIN_SECONDS:
                continue
            if waited > (limit := max(limit, GRACE_SECONDS + sum(self._allowances))):
                raise HangError(f"a kernel has not ended after {waited:.0f} s")
            time.sleep(min(waited / 32, 0.01))
