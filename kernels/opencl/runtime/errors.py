"""Turns pyopencl's errors into those that the engine acts on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError

_NO_ROOM = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


class OutOfResourcesError(DeviceFaultError):
    """Drivers say this both for a lack of memory and after a kernel has crashed."""


def error_for(status: int, message: str) -> Exception:
    if status == cl.status_code.OUT_OF_RESOURCES:
        return OutOfResourcesError(message)
    return DeviceMemoryError(message) if status in _NO_ROOM else DeviceFaultError(message)


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise error_for(error.code, str(error)) from error
