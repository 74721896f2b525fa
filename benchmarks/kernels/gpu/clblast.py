"""CLBlast's SGEMM, the usual OpenCL library, if its shared library is installed."""

from __future__ import annotations

import ctypes.util
import statistics
import time
from ctypes import c_float, c_size_t, c_void_p

import pyopencl as cl

from benchmarks.kernels.gpu import cases

LIBRARY = ctypes.util.find_library("clblast")
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_REPEATS = 5


def product(device: cl.Device, case: cases.Gemm) -> tuple[str, float]:
    """With the better layout of the weights, and its scratch memory allocated beforehand."""
    library, context = ctypes.CDLL(LIBRARY), cl.Context([device])
    queue, step = cl.CommandQueue(context), case.step()
    a, b = (
        cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=cases.array_of(operand))
        for operand in (step.input, step.weights)
    )
    c = cl.Buffer(context, cl.mem_flags.READ_WRITE, step.output.nbytes)
    scratch = cl.Buffer(context, cl.mem_flags.READ_WRITE, 2 * (a.size + b.size + c.size))

    def matrix(buffer: cl.Buffer, pitch: int) -> tuple[object, ...]:
        return c_void_p(buffer.int_ptr), c_size_t(0), c_size_t(pitch)

    def once(layout: int) -> float:
        start = time.perf_counter()
        for _ in range(_REPEATS):
            status = library.CLBlastSgemmWithTempBuffer(
                *(_ROW_MAJOR, _AS_IS, layout),
                *map(c_size_t, (case.rows, case.columns, case.depth)),
                *(c_float(1), *matrix(a, case.depth)),
                *matrix(b, case.columns if layout == _AS_IS else case.depth),
                *(c_float(0), *matrix(c, case.columns)),
                *(ctypes.byref(c_void_p(queue.int_ptr)), None, c_void_p(scratch.int_ptr)),
            )
            if status:
                raise RuntimeError(f"CLBlast failed with status {status}")
        queue.finish()
        return (time.perf_counter() - start) / _REPEATS

    return "CLBlast", min(
        statistics.median([once(layout) for _ in range(case.pace.rounds + 1)][1:])
        for layout in (_AS_IS, _TRANSPOSED)
    )
