"""The programs that a device leaves to others: for its arithmetic, or for its limits."""

import copy

import numpy as np
import pyopencl as cl
import pytest

from gemmserve import Engine, GemmserveError
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Buffer
from gemmserve.kernels.opencl import OpenClBackend
from gemmserve.kernels.opencl.planning import limits
from gemmserve.kernels.opencl.runtime import streams
from gemmserve.kernels.opencl.tuning import float_test
from gemmserve.kernels.stage import IntegerStage
from gemmserve.kernels.steps import Conv, TopK, Window
from tests.kernels.cases import FAMILIES
from tests.kernels.opencl.devices import default_backend, first_device
from tests.kernels.opencl.programs import alone, copies, product


def test_a_division_that_cannot_be_exact_is_refused(opencl):
    opencl._divides_exactly = False
    assert "division" in opencl.refusal(FAMILIES["quantize"].case(0).program)
    for harmless in ("gemm_float", "copy", "add", "lstm"):
        assert opencl.refusal(FAMILIES[harmless].case(0).program) is None


def test_a_device_with_inexact_floats_refuses_only_those(opencl, monkeypatch, caplog):
    monkeypatch.setattr(OpenClBackend, "_open", lambda self, path: opencl.context)
    monkeypatch.setattr(float_test, "claims", lambda _, flag: flag != cl.device_fp_config.DENORM)
    inexact = OpenClBackend(first_device())
    assert "leaves float32 to others" in caplog.text
    for family in ("gemm_float", "conv_float", "dequantize", "pointwise"):
        assert "lacks subnormal" in inexact.refusal(FAMILIES[family].case(0).program)
    for harmless in ("copy", "add", "lstm"):
        assert inexact.refusal(FAMILIES[harmless].case(0).program) is None


def test_a_buffer_past_the_allocation_limit_is_refused(opencl):
    opencl.context.max_bytes = 4000
    assert opencl.refusal(copies(1000)[0]) is None
    assert "at most 4000 bytes" in opencl.refusal(copies(1001)[0])


def top_k(rows, length, k):
    output, indices = (Buffer(dtype, (rows, k)) for dtype in (INT8, INT32))
    return TopK(input=Buffer(INT8, (rows, length)), output=output, indices=indices)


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
    monkeypatch.setattr(OpenClBackend, "_open", lambda self, path: copy.copy(device))
    monkeypatch.setattr(streams.StreamPool, "close", lambda streams: None)
    a, b = np.full((1, 1), 2, FLOAT32), np.ones((1, 10_000), FLOAT32)
    with Engine(devices="cpu,opencl", max_scratch_size=3_000_000) as engine:
        with pytest.raises(GemmserveError, match="scratch, and the limit is 1000000"):
            engine.gemm(a=a, b=b, device="opencl")
        assert (engine.gemm(a=a, b=b, device="auto").data == 2).all()
