"""Errors of the driver, and kernels that never end."""

import subprocess
import sys
from contextlib import contextmanager
from itertools import chain, repeat
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError
from gemmserve.kernels.opencl.planning import builder
from gemmserve.kernels.opencl.runtime import commands, pinned, streams, watchdog
from tests.kernels.harness import Cache
from tests.kernels.opencl.devices import first_device
from tests.kernels.opencl.programs import cl_error, copies


@pytest.mark.parametrize(
    ("status", "context_works", "expected"),
    [
        (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, True, DeviceMemoryError),
        (cl.status_code.OUT_OF_RESOURCES, True, DeviceMemoryError),
        (cl.status_code.OUT_OF_RESOURCES, False, DeviceFaultError),
        (cl.status_code.INVALID_COMMAND_QUEUE, True, DeviceFaultError),
    ],
)
@pytest.mark.parametrize("call", ["Buffer", "enqueue_copy", "enqueue", "wait"])
def test_a_driver_error_is_translated_and_the_next_run_works(
    opencl, call, status, context_works, expected, monkeypatch
):
    program, x = copies(1000, 3)
    executable, allocate = opencl.compile(program, Cache()), cl.Buffer

    def allocate_little(context, flags, size):
        return allocate(context, flags, size) if size < 100 else cl_error(status)()

    with monkeypatch.context() as patch:
        if call == "enqueue_copy":
            patch.setattr(streams, "_MAILBOX_BYTES", 0)
            patch.setattr(streams, "pin", lambda queue, nbytes: pinned.pin(queue, 64))
        if call in ("enqueue", "wait"):
            faulty = mock.Mock(wraps=commands._driver)
            once = [(status, 0) if call == "enqueue" else status]
            getattr(faulty, call).side_effect = chain(once, repeat(mock.DEFAULT))
            patch.setattr(commands, "_driver", faulty)
        else:
            patch.setattr(cl, call, allocate_little if call == "Buffer" else cl_error(status))
        if not context_works:
            patch.setattr(cl, "enqueue_fill_buffer", cl_error(status))
        with pytest.raises(expected):
            executable.run([x])
    assert np.array_equal(executable.run([x])[0], x)


def test_a_closed_backend_runs_nothing(opencl):
    program, x = copies(10)
    executable = opencl.compile(program, Cache())
    opencl.close()
    with pytest.raises(DeviceFaultError, match="closed"):
        executable.run([x])


@contextmanager
def held_up(opencl, patch):
    """Meanwhile, no kernel that is enqueued can start."""
    gate, start = cl.UserEvent(opencl.context.handle), commands.start

    def behind_gate(queue, launches):
        cl.enqueue_barrier(queue, [gate])
        return start(queue, launches)

    patch.setattr(commands, "start", behind_gate)
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


@pytest.mark.parametrize("length", [10, 1_500_000], ids=["small result", "large result"])
@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_kernel_that_never_ends_is_a_fault(opencl, length, runs_before, monkeypatch):
    program, x = copies(length)
    monkeypatch.setattr(builder, "_LEAST_BYTES", 1e12)
    executable = opencl.compile(program, Cache())
    for _ in range(runs_before):
        executable.run([x])
    with monkeypatch.context() as patch, held_up(opencl, patch):
        patch.setattr(watchdog, "GRACE_SECONDS", 0.01)
        patch.setattr(watchdog, "_TIMES_AS_LONG", 1)
        with pytest.raises(DeviceFaultError, match="has not ended"):
            executable.run([x])
    assert np.array_equal(executable.run([x])[0], x)


def test_a_process_can_exit_after_a_hang():
    if not first_device().handle.type & cl.device_type.CPU:
        pytest.skip("a GPU's driver may itself wait at exit")
    command = [sys.executable, "-m", "tests.kernels.opencl.hang_and_exit"]
    assert "has not ended" in subprocess.check_output(command, text=True, timeout=60)
