"""Run as a module, it gives up on a transfer that never ends. It must still be able to exit."""

import ctypes

import pyopencl as cl

from gemmserve.kernels.opencl import discover, lanes, patience
from gemmserve.kernels.opencl.launch import Plan

if __name__ == "__main__":
    patience.GRACE_SECONDS = 0.0
    context = cl.Context([discover().devices[0].handle])
    lane = lanes.Lane(context, {}, patience.Patience(spins=False))
    gate = cl.UserEvent(context)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(gate))  # it stays shut to the end
    barrier = cl.enqueue_barrier(lane._queue, [gate])
    lane._staging.upload(cl.Buffer(context, cl.mem_flags.READ_WRITE, 4), lanes.NO_FAILURE)
    try:
        lane._await(barrier, Plan({}, (), (), (), 0.0), None)
    except patience.HangError as error:
        print(error)
