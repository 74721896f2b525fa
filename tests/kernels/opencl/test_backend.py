"""What the OpenCL backend adds to the step tests: memory, faults, fallbacks and refusals."""

import copy
import gc
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from contextlib import contextmanager
from itertools import chain, repeat
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmserve import Engine, GemmserveError
from gemmserve.engine.runtime.pool import OverBudgetError, Pool
from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError, StoppedError
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Buffer, Constant
from gemmserve.kernels.opencl import Discovery, OpenClBackend, backend
from gemmserve.kernels.opencl.planning import builder, limits
from gemmserve.kernels.opencl.runtime import commands, compiler, pinned, streams, watchdog
from gemmserve.kernels.opencl.source import modules, records
from gemmserve.kernels.opencl.tuning import float_test, selftest
from gemmserve.kernels.program import Program
from gemmserve.kernels.stage import IntegerStage
from gemmserve.kernels.steps import Conv, Copy, Gemm, TopK, Window
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache, Expectation
from tests.kernels.opencl.devices import default_backend, first_device


def idle_bytes(opencl):
    return sum(stream.arena.nbytes for stream in opencl.context.streams._idle)


@pytest.fixture
def opencl():
    """The shared device, with streams of its own."""
    own = copy.copy(default_backend())
    own.context = copy.copy(own.context)
    shared = own.context.streams
    own.context.streams = streams.StreamPool(shared._context, shared._programs)
    yield own
    own.close()


def copies(length, count=1):
    """A chain of copies of int32, and an input for it."""
    buffers = [Buffer(INT32, (length,)) for _ in range(count + 1)]
    steps = (Copy(input=buffers[i], output=buffers[i + 1], strides=(1,)) for i in range(count))
    return Program((buffers[0],), (buffers[-1],), tuple(steps)), np.arange(length, dtype=INT32)


def cl_error(status):
    def fail(*arguments, **keywords):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=status, routine="test"))

    return fail


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying(value, x):
    by = records.divisor(value)
    for dividend in (x, x - x % value, max(x - x % value - 1, 0), 2**31 - 1):
        assert (
            (dividend * by.multiplier >> 32) + dividend
        ) % 2**32 >> by.shift == dividend // value


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError):
        records.record("Divisor", valeu=1)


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


def test_a_new_shape_builds_nothing(opencl, monkeypatch):
    monkeypatch.setattr(cl.Program, "build", cl_error(cl.status_code.COMPILER_NOT_AVAILABLE))
    case = FAMILIES["network_classifier"].case(0)
    executable = opencl.compile(case.program, Cache())
    Expectation(case).check(executable.run(case.inputs), executable.kernels)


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


def test_running_out_of_memory_frees_idle_arenas(opencl, monkeypatch):
    program, x = copies(1000)
    opencl.compile(program, Cache()).run([x])
    assert idle_bytes(opencl) > 0
    monkeypatch.setattr(cl, "Buffer", cl_error(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE))
    with pytest.raises(DeviceMemoryError):
        opencl.compile(FAMILIES["network_classifier"].case(0).program, Cache())
    assert idle_bytes(opencl) == 0


def test_a_closed_backend_runs_nothing(opencl):
    program, x = copies(10)
    executable = opencl.compile(program, Cache())
    opencl.close()
    with pytest.raises(DeviceFaultError, match="closed"):
        executable.run([x])


def test_a_division_that_cannot_be_exact_is_refused(opencl):
    opencl._divides_exactly = False
    assert "division" in opencl.refusal(FAMILIES["quantize"].case(0).program)
    for harmless in ("gemm_float", "copy", "add", "lstm"):
        assert opencl.refusal(FAMILIES[harmless].case(0).program) is None


def test_a_device_with_inexact_floats_refuses_only_those(opencl, monkeypatch, caplog):
    monkeypatch.setattr(backend, "_open", lambda info, path: opencl.context)
    monkeypatch.setattr(float_test, "claims", lambda _, flag: flag != cl.device_fp_config.DENORM)
    inexact = OpenClBackend(first_device())
    assert "leaves float32 to others" in caplog.text
    for family in ("gemm_float", "conv_float", "dequantize", "pointwise"):
        assert "lacks subnormal" in inexact.refusal(FAMILIES[family].case(0).program)
    for harmless in ("copy", "add", "lstm"):
        assert inexact.refusal(FAMILIES[harmless].case(0).program) is None


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("fma(as_float(a), as_float(b), sum)", "as_float(a) * as_float(b) + sum"),
        (
            "dot_add_chunks(a[j], b[j], sum)",
            "dot_add_chunks(a[j].yxzw, b[j].yxzw, sum)",
        ),
        (
            "isnan(x) ? as_float(0x7fc00000) : x",
            "fabs(x) < FLT_MIN ? 0.0f : isnan(x) ? as_float(0x7fc00000) : x",
        ),
        ("isnan(x) ? as_float(0x7fc00000) : x", "isnan(x) ? as_float(0x7fffffff) : x"),
    ],
    ids=["unfused", "another order", "no subnormals", "another NaN"],
)
@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_the_float_test_notices_other_arithmetic(opencl, right, wrong):
    context = opencl.context
    assert float_test.float_defect(context) is None
    module = modules.untiled_module(context.tuning, True)
    assert right in module.source
    spoiled = cl.Program(context.handle, module.source.replace(right, wrong)).build(["-w"])
    context.streams = streams.StreamPool(context.handle, context._programs | {module: spoiled})
    assert "other float32 bytes" in float_test.float_defect(context)


def test_a_buffer_past_the_allocation_limit_is_refused(opencl):
    opencl.context.max_bytes = 4000
    assert opencl.refusal(copies(1000)[0]) is None
    assert "at most 4000 bytes" in opencl.refusal(copies(1001)[0])


def product(rows, columns, weights=Buffer):
    """Of depth 1, which is padded most."""
    x, w = Buffer(INT8, (1, rows, 1)), weights(INT8, (1, 1, columns))
    stage = IntegerStage(low=-999, high=999)
    return Gemm(input=x, weights=w, stage=stage, output=Buffer(INT32, (1, rows, columns)))


def top_k(rows, length, k):
    output, indices = (Buffer(dtype, (rows, k)) for dtype in (INT8, INT32))
    return TopK(input=Buffer(INT8, (rows, length)), output=output, indices=indices)


def alone(step):
    return Program((), (), (step,))


@pytest.mark.parametrize(
    ("step", "nbytes"),
    [
        (product(1, 1000), 16 + (128 + 4) * 1000),
        (product(1000, 1), 16 * 1000 + 128 + 4),
        (top_k(10, 256, 16), 8 * 10 * 256),
    ],
    ids=["weights", "input", "keys"],
)
def test_scratch_past_its_limit_is_refused(opencl, step, nbytes):
    opencl._scratch_limit = nbytes
    assert opencl.refusal(alone(step)) is None
    opencl._scratch_limit -= 1
    assert f"needs {nbytes} bytes of scratch" in opencl.refusal(alone(step))


def test_more_work_items_than_can_be_counted_are_refused(opencl):
    """The second pass has 32 for each row of 17."""
    opencl.context.max_bytes = 1 << 40
    assert opencl.refusal(alone(top_k(2**26, 17, 16))) is None
    assert "work-items" in opencl.refusal(alone(top_k(2**26 + 1, 17, 16)))


def test_steps_that_are_too_small_for_a_dry_run_are_harmless(opencl):
    mostly_padding = Conv(
        input=Buffer(INT8, (1, 5000, 1, 1)),
        weights=Buffer(INT8, (1, 1, 3, 1)),
        window=Window((1, 3), strides=(5000, 1), padding=(0, 2500)),
        stage=IntegerStage(low=-999, high=999),
        output=Buffer(INT32, (1, 1, 4999, 1)),
    )
    programs = (FAMILIES[name].case(0).program for name in FAMILIES if "large" not in name)
    for step in (mostly_padding, *(step for program in programs for step in program.steps)):
        nbytes = sum(buffer.nbytes for buffer in step.reads + step.writes)
        assert max(limits.demand_of(opencl.context, step)) <= limits.MOST_GROWTH * nbytes


def test_the_engine_limits_scratch_and_auto_then_takes_the_cpu(monkeypatch):
    device = default_backend().context
    monkeypatch.setattr(backend, "_open", lambda info, path: copy.copy(device))
    monkeypatch.setattr(streams.StreamPool, "close", lambda streams: None)
    a, b = np.full((1, 1), 2, FLOAT32), np.ones((1, 10_000), FLOAT32)
    with Engine(devices="cpu,opencl", max_scratch_size=3_000_000) as engine:
        with pytest.raises(GemmserveError, match="scratch, and the limit is 1000000"):
            engine.gemm(a=a, b=b, device="opencl")
        assert (engine.gemm(a=a, b=b, device="auto").data == 2).all()


def test_weights_over_the_budget_take_no_memory(opencl, monkeypatch):
    monkeypatch.setattr(cl, "Buffer", cl_error(cl.status_code.OUT_OF_RESOURCES))
    step = product(1, 1000, lambda dtype, shape: Constant.of(np.ones(shape, dtype)))
    with pytest.raises(OverBudgetError):
        Pool(100_000).get("key", lambda cache: opencl.compile(alone(step), cache))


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


def test_the_self_test_notices_a_wrong_answer(opencl, monkeypatch):
    run = selftest.OpenClExecutable.run

    def one_bit_off(executable, inputs):
        (output,) = run(executable, inputs)
        output.view(INT32)[0, -1, -1] ^= 1
        return [output]

    monkeypatch.setattr(selftest.OpenClExecutable, "run", one_bit_off)
    with pytest.raises(DeviceFaultError, match="wrong answer"):
        selftest.self_test(opencl.context)


def test_paths_that_fail_fall_back_step_by_step(monkeypatch, caplog):
    """The tensor path fails in a real child process, since no such path exists."""
    tried, working = [], default_backend().context

    def open_tested(info, tuning, is_wanted):
        tried.append(tuning.path)
        if tuning.path != "portable":
            raise DeviceFaultError("it does not compile")
        return working

    monkeypatch.setattr(backend, "paths_offered", lambda device: ["absent", "dp4a", "portable"])
    monkeypatch.setattr(backend, "TENSOR_PATHS", ["absent"])
    monkeypatch.setattr(backend, "open_tested", open_tested)
    assert OpenClBackend(first_device()).context is working
    assert tried == ["dp4a", "portable"]
    assert "cannot use absent" in caplog.text and "has no path absent" in caplog.text
    with pytest.raises(DeviceFaultError, match="does not compile"):
        OpenClBackend(first_device(), "dp4a")


def test_the_test_in_a_subprocess_passes_sound_kernels_and_misses_a_lost_device(monkeypatch):
    info, tuning = first_device(), default_backend().context.tuning
    selftest.test_in_subprocess(info, tuning, lambda: True)
    monkeypatch.setattr(selftest, "discover", lambda gpus_only: Discovery((), "it is gone"))
    with pytest.raises(DeviceFaultError, match="no longer lists it"):
        selftest.test_in_subprocess(info, tuning, lambda: True)


@pytest.mark.parametrize(("ending", "paths"), [("SIGINT", 1), ("SIGTERM", 1), ("SIGSEGV", 2)])
def test_only_a_self_test_that_crashes_leads_to_a_slower_path(monkeypatch, ending, paths):
    run = mock.Mock(return_value=(-signal.Signals[ending], b""))
    monkeypatch.setattr(selftest, "_run", run)
    monkeypatch.setattr(backend, "paths_offered", lambda device: ["wgmma", "mma"])
    with pytest.raises(InterruptedError if paths == 1 else DeviceFaultError):
        OpenClBackend(first_device())
    assert run.call_count == paths


@pytest.mark.parametrize("tested_in_a_subprocess", [[], ["portable"]])
def test_a_start_that_is_no_longer_wanted_ends(monkeypatch, tested_in_a_subprocess):
    monkeypatch.setattr(backend, "TENSOR_PATHS", tested_in_a_subprocess)
    monkeypatch.setattr(compiler, "_build", build := mock.Mock())
    with pytest.raises(StoppedError):
        OpenClBackend(first_device(), "portable", is_wanted=iter([True, False]).__next__)
    assert build.call_count == (0 if tested_in_a_subprocess else 1)


def test_a_kernel_that_takes_only_smaller_groups_is_found_out(opencl, monkeypatch):
    if first_device().is_gpu:
        pytest.skip("NVIDIA's driver is not asked")
    module = modules.steps_module(opencl.context.tuning)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *arguments: module.threads - 1)
    (build,) = compiler.build_each(opencl.context.handle, [module])
    assert isinstance(build.exception(), compiler.GroupTooLargeError)


def test_a_build_keeps_the_warning_filters_that_another_thread_sets_meanwhile(opencl, monkeypatch):
    def build(context, module):
        warnings.filterwarnings("ignore", category=BytesWarning, message="the user's")

    monkeypatch.setattr(compiler, "_build", build)
    list(compiler.build_each(opencl.context.handle, [modules.steps_module(opencl.context.tuning)]))
    assert warnings.filters[0][1].pattern == "the user's"


def test_groups_shrink_until_the_kernels_take_them(opencl, monkeypatch):
    def open_tested(info, tuning, is_wanted):
        if max(module.threads for module in modules.all_modules(tuning)) > 32:
            raise compiler.GroupTooLargeError
        return opencl.context

    monkeypatch.setattr(backend, "open_tested", open_tested)
    assert OpenClBackend(first_device(), "portable").context is opencl.context


def test_a_path_that_the_device_lacks_is_refused():
    with pytest.raises(DeviceFaultError, match=r"choose one of .*portable"):
        OpenClBackend(first_device(), "abacus")
