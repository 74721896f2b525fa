import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gemmserve.kernels.cpu import CpuBackend, available_isas
from tests.kernels.cases import FAMILIES
from tests.kernels.cpu.programs import gaussian_bytes, gemm
from tests.kernels.harness import Cache


@pytest.fixture(scope="module")
def case():
    """Large enough to be shared among threads, and for its output to be recycled."""
    rng = np.random.default_rng(0)
    return gemm(rng.integers(0, 256, (96, 128), np.uint8), gaussian_bytes(rng, (128, 256)))


def exact(case, x):
    return x.astype(np.int32) @ case.program.steps[0].weights.load()


def test_the_best_instruction_set_is_the_default():
    assert CpuBackend(1).isa == available_isas()[0]
    assert CpuBackend(1, "Portable").isa == available_isas()[-1] == "portable"


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=f"'sse9'.*{', '.join(available_isas())}"):
        CpuBackend(isa="sse9")
    with pytest.raises(ValueError, match="at least 1"):
        CpuBackend(threads=0)


def test_inputs_that_do_not_match_are_refused(case):
    executable = CpuBackend(1).compile(case.program, Cache())
    (x,) = case.inputs
    for inputs, cause in [([], "1 inputs"), ([x[:, 1:]], "bytes"), ([x.T], "contiguous")]:
        with pytest.raises(ValueError, match=cause):
            executable.run(inputs)


def test_profile_times_each_step():
    case = FAMILIES["network_of_convolutions"].case(0)
    seconds = CpuBackend(1).compile(case.program, Cache()).profile(case.inputs)
    assert len(seconds) == len(case.program.steps)
    assert min(seconds) > 0


def test_an_output_is_not_reused_while_a_view_of_it_lives(case):
    executable = CpuBackend(1).compile(case.program, Cache())
    (x,) = case.inputs
    view = executable.run([x])[0][0, 5:]
    for _ in range(3):
        executable.run([~x])[0].fill(0)
    np.testing.assert_array_equal(view, exact(case, x)[0, 5:])


def test_prepared_weights_live_as_long_as_their_executable(case):
    cache = Cache()
    executable = CpuBackend(1).compile(case.program, cache)
    (prepared,) = map(weakref.ref, cache.values())
    cache.clear()
    gc.collect()
    assert prepared() is not None
    del executable
    assert prepared() is None


@pytest.mark.parametrize("callers", [1, 2, 7])
def test_callers_share_the_workers_even_while_they_end(case, callers):
    backend = CpuBackend(4)
    executable = backend.compile(case.program, Cache())
    inputs = [case.inputs[0] ^ i for i in range(4)]
    expected = [exact(case, x) for x in inputs]

    def call(turn):
        if turn == 30:
            backend.close()
        return np.array_equal(executable.run([inputs[turn % 4]])[0], expected[turn % 4])

    with ThreadPoolExecutor(callers) as pool:
        assert all(pool.map(call, range(40)))


def test_idle_workers_sleep(case):
    backend = CpuBackend(4)
    backend.compile(case.program, Cache()).run(case.inputs)

    def is_quiet():
        start = time.process_time()
        time.sleep(0.1)
        return time.process_time() - start < 0.02

    assert any(is_quiet() for _ in range(30))  # other tests' threads may be winding down
