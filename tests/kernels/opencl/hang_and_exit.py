"""Run as a module, it gives up on a transfer that never ends. It must still be able to exit."""

import ctypes

import pyopencl as cl

from gemmserve.kernels.opencl import discover
from gemmserve.kernels.opencl.runtime import streams, watchdog
from gemmserve.kernels.opencl.runtime.launch import FRESH_STATUS, Schedule
from gemmserve.kernels.opencl.runtime.pinned import PinnedHeap
from gemmserve.kernels.opencl.tuning.choices import ANY_GPU

if __name__ == "__main__":
    watchdog.GRACE_SECONDS = 0.0
    context = cl.Context([discover().devices[0].handle])
    stream = streams.Stream(context, {}, watchdog.Watchdog(spins=False), PinnedHeap(context))
    gate = cl.UserEvent(context)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(gate))  # it stays shut to the end
    barrier = cl.enqueue_barrier(stream._queue, [gate])
    stream._staging.upload(cl.Buffer(context, cl.mem_flags.READ_WRITE, 12), FRESH_STATUS)
    stream._queue.flush()
    try:
        stream._await(barrier, Schedule(ANY_GPU, {}, (), (), (), 0.0), None)
    except watchdog.HangError as error:
        print(error)
