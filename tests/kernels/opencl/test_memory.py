"""The backend's memory: staging, pinned inputs, arenas and packed weights."""

import gc
import threading
import weakref

import numpy as np
import pyopencl as cl
import pytest

from gemmserve.engine.runtime.pool import OverBudgetError, Pool
from gemmserve.kernels.backend import DeviceMemoryError
from gemmserve.kernels.buffers import INT8, INT32, Buffer, Constant
from gemmserve.kernels.opencl.runtime import pinned, streams
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import IntegerStage
from gemmserve.kernels.steps import Copy, Gemm
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache
from tests.kernels.opencl.programs import alone, cl_error, copies, product


def idle_bytes(opencl):
    return sum(stream.arena.nbytes for stream in opencl.context.streams._idle)


@pytest.mark.parametrize("length", [1_500_003, 5_000_003], ids=["one thread", "several"])
def test_tensors_larger_than_the_staging_memory_arrive_whole(opencl, length):
    program, x = copies(length)
    assert np.array_equal(opencl.compile(program, Cache()).run([x])[0], x)


@pytest.mark.parametrize("length", [1000, 400_000], ids=["at once", "in stages"])
def test_an_input_in_pinned_memory_arrives_whole(opencl, length):
    program, x = copies(length)
    inside = opencl.pinned(x.nbytes + 8)[8:].view(INT32)
    inside[:] = x
    assert opencl.context.streams.heap.holds(inside) and not opencl.context.streams.heap.holds(x)
    assert np.array_equal(opencl.compile(program, Cache()).run([inside])[0], x)


def test_pinned_memory_comes_back_with_its_last_view(opencl, monkeypatch):
    monkeypatch.setattr(pinned, "_HEAP_BYTES", 3 * 4096)
    first, second, third = (opencl.pinned(4000) for _ in range(3))
    first[:], second[:], third[:] = 1, 2, 3
    view = np.frombuffer(second.data[5:], np.uint8)[5:]
    del second
    assert opencl.pinned(1) is None
    del view
    assert opencl.pinned(4097) is None
    opencl.pinned(4096)[:] = 4
    assert (set(first), set(third)) == ({1}, {3})


def test_a_program_still_runs_after_another_has_grown_the_arena(opencl):
    (small, x), (large, y) = copies(10, 3), copies(100_000)
    executable = opencl.compile(small, Cache())
    executable.run([x])
    opencl.compile(large, Cache()).run([y])
    assert np.array_equal(executable.run([x + 1])[0], x + 1)


def test_intermediates_share_memory(opencl):
    program, x = copies(1000, 20)
    assert sum(opencl.compile(program, Cache()).schedule.blocks.values()) < 3 * x.nbytes


def test_small_buffers_that_last_leave_large_blocks_free(opencl):
    x, steps = Buffer(INT32, (1,)), []
    for _ in range(20):
        large, small, kept = (Buffer(INT32, (length,)) for length in (10_000, 1, 1))
        for source, output in ((x, large), (large, small), (small, kept)):
            steps.append(Copy(input=source, output=output, strides=(0,)))
    program = Program((x,), tuple(step.output for step in steps[2::3]), tuple(steps))
    assert sum(opencl.compile(program, Cache()).schedule.blocks.values()) < 2 * large.nbytes


def test_a_large_arena_is_given_back_when_idle(opencl, monkeypatch):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    monkeypatch.setattr(streams, "KEPT_ARENA_BYTES", 500_000)
    program, x = copies(100_000)
    executable = opencl.compile(program, Cache())
    executable.run([x])
    timers.pop().function()
    assert idle_bytes(opencl) >= 2 * x.nbytes, "it was needed just now"
    monkeypatch.setattr(streams, "LARGE_ARENA_SECONDS", 0)
    timers.pop().function()
    assert (idle_bytes(opencl), timers) == (0, [])
    assert np.array_equal(executable.run([x])[0], x)


def test_weights_are_packed_once_and_freed_with_their_last_user(opencl):
    loads, cache = [], Cache()
    weights = Constant(INT8, (1, 40, 24), "w", lambda: loads.append(1) or np.ones((40, 24), INT8))
    for rows in (1, 50):
        x, y = Buffer(INT8, (1, rows, 40)), Buffer(INT32, (1, rows, 24))
        stage = IntegerStage(low=-999, high=999)
        step = Gemm(input=x, weights=weights, input_zero_point=-rows % 7, stage=stage, output=y)
        executable = opencl.compile(Program((x,), (y,), (step,)), cache)
        assert (executable.run([np.zeros(x.shape, INT8)])[0] == -40 * (-rows % 7)).all()
    assert len(loads) == len(cache) == 1
    packed = weakref.ref(cache.popitem()[1].parts[0])
    del executable
    gc.collect()
    assert packed() is None


def test_running_out_of_memory_frees_idle_arenas(opencl, monkeypatch):
    program, x = copies(1000)
    opencl.compile(program, Cache()).run([x])
    assert idle_bytes(opencl) > 0
    monkeypatch.setattr(cl, "Buffer", cl_error(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE))
    with pytest.raises(DeviceMemoryError):
        opencl.compile(FAMILIES["network_classifier"].case(0).program, Cache())
    assert idle_bytes(opencl) == 0


def test_weights_over_the_budget_take_no_memory(opencl, monkeypatch):
    monkeypatch.setattr(cl, "Buffer", cl_error(cl.status_code.OUT_OF_RESOURCES))
    step = product(1, 1000, lambda dtype, shape: Constant.of(np.ones(shape, dtype)))
    with pytest.raises(OverBudgetError):
        Pool(100_000).get("key", lambda cache: opencl.compile(alone(step), cache))
