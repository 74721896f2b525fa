"""Launches and transfers as bytes, which C++ hands to the driver without the interpreter lock.

pyopencl asks for an event with every command, which on NVIDIA costs as much as the command.
"""

from __future__ import annotations

import ctypes
import struct

import pyopencl as cl
from pyopencl import _cl

from gemmserve.kernels.cpu._native import OpenClDriver
from gemmserve.kernels.opencl.runtime.errors import error_for
from gemmserve.kernels.opencl.runtime.launch import Launch

# A command is its kernel or buffer, and then the rest of `Command` in cpu/binding/opencl.cpp.
_HANDLE, _REST, _TRANSFER = struct.Struct("P"), struct.Struct("NNPNNN"), struct.Struct("PNNPNNN")
_LAUNCH, _WRITE, _READ = range(3)
_SPAN = struct.Struct("II")  # as in cl/common.cl

_FUNCTIONS = (
    *("clSetKernelArg", "clEnqueueNDRangeKernel", "clEnqueueWriteBuffer", "clEnqueueReadBuffer"),
    *("clFlush", "clGetEventInfo"),
)
_loader = ctypes.CDLL(_cl.__file__)  # the one that pyopencl is linked to
_driver = OpenClDriver([ctypes.cast(_loader[n], ctypes.c_void_p).value or 0 for n in _FUNCTIONS])


def handle_of(kernel: cl.Kernel) -> bytes:
    """The start of a launch. The kernel's buffers must be set, and it must outlive the command."""
    return _HANDLE.pack(kernel.int_ptr)


def covering(launch: Launch, first: int, end: int) -> bytes:
    """The rest of a launch, for these of its tasks."""
    sizes = launch.items(end - first), launch.module.threads
    rest = _REST.pack(_LAUNCH, len(launch.record), 0, len(launch.buffers), *sizes)
    return rest + _SPAN.pack(first, end) + launch.record[_SPAN.size :]


def write(buffer: cl.Buffer, address: int, nbytes: int) -> bytes:
    return _TRANSFER.pack(buffer.int_ptr, _WRITE, nbytes, address, 0, 0, 0)


def read(buffer: cl.Buffer, address: int, nbytes: int) -> bytes:
    return _TRANSFER.pack(buffer.int_ptr, _READ, nbytes, address, 0, 0, 0)


def enqueue(queue: cl.CommandQueue, commands: bytes) -> None:
    _check(_driver.enqueue(queue.int_ptr, commands, False)[0])


def start(queue: cl.CommandQueue, commands: bytes) -> cl.Event:
    """Also flushes the queue, and returns the last command's event."""
    status, event = _driver.enqueue(queue.int_ptr, commands, True)
    _check(status)
    return cl.Event.from_int_ptr(event, retain=False)


def has_ended(event: cl.Event, waited: float, spin_limit: float, limit: float) -> bool:
    """Goes on waiting until `limit` seconds have been waited, and spins until `spin_limit`."""
    status = _driver.wait(event.int_ptr, waited, spin_limit, limit)
    _check(min(status, 0))
    return status == 0


def _check(status: int) -> None:
    if status:
        raise error_for(status, f"a kernel or a transfer failed with status {status}")
