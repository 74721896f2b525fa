"""An OpenCL device, as the manager uses it."""

import numpy as np
from numpy.testing import assert_array_equal

from gemmserve import Engine
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from tests.engine.jobs import output, submit
from tests.kernels.opencl.devices import first_device


def test_a_queued_jobs_large_input_is_staged_whole_in_pinned_memory(monkeypatch):
    first_device()
    run, given = OpenClExecutable.run_timed, []
    a = np.random.default_rng(0).integers(-128, 128, (1024, 1024), np.int8)
    b = a[:, :2].copy()
    with Engine(devices="cpu,opencl", threads=1) as engine:
        monkeypatch.setattr(
            OpenClExecutable, "run_timed", lambda *args: given.append(args[1]) or run(*args)
        )
        job = submit(engine, a=a, b=b, device="opencl:0")
        assert_array_equal(output(job), a.astype(np.int32) @ b.astype(np.int32))
        device = engine._core.manager.devices[1]
        [[large, small]] = given
        assert device.backend.is_pinned(large) and not device.backend.is_pinned(small)
        assert device.staged(large) is large
