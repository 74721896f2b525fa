"""Every step, on every backend, gives the reference's results.

Select with -k, as in `-k "gemm and cpu-avx2 and not large"`. A failure names its case:
`FAMILIES["gemm_integer"].case(17)` rebuilds it.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest

from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import Constant
from gemmserve.kernels.reference.steps import MEANINGS
from gemmserve.kernels.steps import Step
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache, Expectation, compile_or_skip, guarded, with_guards


@lru_cache(maxsize=1)
def expectations(family):
    return [Expectation(case) for case in FAMILIES[family].cases()]


def reversed_inputs(case):
    """Other valid inputs for the same program."""
    return [np.flip(array).copy() for array in case.inputs]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    """Of module scope, so that all backends run a family while its results are cached."""
    return request.param


def test_step(family, backend):
    for index, expectation in enumerate(expectations(family)):
        case, at_end = expectation.case, index % 4 != 3
        print(case.name)  # so that -s shows which case crashed
        program = with_guards(case.program, at_end)
        executable = compile_or_skip(backend, program, Cache(roomy=index % 5 != 4))
        if index % 3 == 1:  # nothing of one run may linger in the next
            executable.run(reversed_inputs(case))
        outputs = executable.run([guarded(array, at_end) for array in case.inputs])
        expectation.check(outputs, executable.kernels)


@pytest.mark.parametrize("name", ["network_of_convolutions", "network_classifier", "lstm"])
def test_many_threads_run_one_executable(name, backend):
    case = FAMILIES[name].case(0)
    both = [Expectation(case), Expectation(replace(case, inputs=reversed_inputs(case)))]
    executable = compile_or_skip(backend, case.program)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda turn: executable.run(turn.case.inputs), both * 6))
    for expectation, outputs in zip(both * 6, results, strict=True):
        expectation.check(outputs, executable.kernels)


def test_timed_run_gives_the_same_results(backend):
    case = FAMILIES["network_of_convolutions"].case(1)
    executable = compile_or_skip(backend, case.program)
    outputs, timing = executable.run_timed(case.inputs)
    Expectation(case).check(outputs, executable.kernels)
    assert timing.run > 0
    assert timing.transfer >= 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantize", np.nan),
        ("quantize_rows", np.nan),
        ("quantize_rows", np.inf),
        ("quantize_rows", -np.inf),
        ("network_classifier", np.nan),
    ],
)
def test_what_cannot_be_quantized_is_refused_by_label(name, value, backend):
    for case in map(FAMILIES[name].case, range(5)):
        step = case.program.steps[0]
        if isinstance(step.input, Constant) or not step.label:
            continue
        executable = compile_or_skip(backend, case.program)
        for position in (0, step.input.size // 2, -1):
            spoiled = case.inputs[0].copy()
            spoiled.flat[position] = value
            with pytest.raises(NotFiniteError) as refusal:
                executable.run([spoiled, *case.inputs[1:]])
            assert refusal.value.args == (step.label,)
        Expectation(case).check(executable.run(case.inputs), executable.kernels)


def concrete_kinds(kind):
    ours = [one for one in kind.__subclasses__() if one.__module__.startswith("gemmserve.")]
    return set().union(*map(concrete_kinds, ours)) or {kind}


def test_every_kind_of_step_has_a_meaning_and_cases():
    small = (family for name, family in FAMILIES.items() if not name.endswith("_large"))
    drawn = {type(step) for family in small for step in family.case(0).program.steps}
    assert concrete_kinds(Step) == set(MEANINGS) == drawn
