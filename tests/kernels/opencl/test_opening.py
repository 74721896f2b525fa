"""Opening a device: its builds, its self-tests, and the slower paths that it falls back to."""

import signal
import warnings
from unittest import mock

import pyopencl as cl
import pytest

from gemmserve.kernels.backend import DeviceFaultError, StoppedError
from gemmserve.kernels.buffers import INT32
from gemmserve.kernels.opencl import Discovery, OpenClBackend, backend
from gemmserve.kernels.opencl.runtime import compiler, streams
from gemmserve.kernels.opencl.source import modules
from gemmserve.kernels.opencl.tuning import float_test, selftest
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache, Expectation
from tests.kernels.opencl.devices import default_backend, first_device
from tests.kernels.opencl.programs import cl_error


def test_a_new_shape_builds_nothing(opencl, monkeypatch):
    monkeypatch.setattr(cl.Program, "build", cl_error(cl.status_code.COMPILER_NOT_AVAILABLE))
    case = FAMILIES["network_classifier"].case(0)
    executable = opencl.compile(case.program, Cache())
    Expectation(case).check(executable.run(case.inputs), executable.kernels)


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
