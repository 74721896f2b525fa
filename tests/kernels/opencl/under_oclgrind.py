"""Small cases on Oclgrind, a simulator that reports out-of-bounds accesses and data races.

`make test-oclgrind` runs this file, in an environment that selects the simulator.
"""

from functools import cache

import pytest

from gemmserve.kernels.opencl import discover
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.runtime import arena
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.source import modules
from gemmserve.kernels.opencl.source.tiles import Tile, Tuning
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache, Expectation

SMALL_FAMILIES = [name for name in FAMILIES if not name.endswith("_large")]
MOST_OPERATIONS, CASES_EACH = 40_000, 2
# A GPU's code, with a tile that spills in two slabs. Groups are small, since a work-item that has
# nothing to do costs the simulator nearly as much as any other.
TILES = (Tile(16, 16, 2, (8, 4)),)
TUNING = Tuning(32, TILES, TILES)


@cache
def simulator():
    (info,) = (info for info in discover().devices if info.platform == "Oclgrind")
    return info


@cache
def context():
    return Context(simulator(), TUNING)


@pytest.fixture(autouse=True)
def exact_blocks(monkeypatch):
    """Headroom would hide an access just past the end of a buffer."""
    monkeypatch.setattr(arena, "with_headroom", lambda nbytes, limit: nbytes)


def small_cases(family):
    cases = (case for case in FAMILIES[family].cases() if case.program.operations < MOST_OPERATIONS)
    return [case for case, _ in zip(cases, range(CASES_EACH), strict=False)]


def run(on, case):
    executable = OpenClExecutable(on, case.program, Cache())
    with on.streams.borrow() as stream:
        stream.drop_arena()
    return executable.run(case.inputs), executable.kernels


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_no_report(family, capfd):
    cases = small_cases(family) or [
        min(FAMILIES[family].cases(), key=lambda c: c.program.operations)
    ]
    for case in cases:
        results = run(context(), case)
        assert not capfd.readouterr().err, case.name
        Expectation(case).check(*results)


@pytest.mark.parametrize(
    ("family", "right", "wrong", "report"),
    [
        ("add", "i < p.span.end) output", "p.span.end && i <= p.span.end) output", "Invalid write"),
        ("softmax", "barrier(CLK_LOCAL_MEM_FENCE);", ";", "data race"),
    ],
)
def test_a_planted_fault_is_reported(family, right, wrong, report, monkeypatch, capfd):
    read = modules.read_source
    monkeypatch.setattr(modules, "read_source", lambda name: read(name).replace(right, wrong))
    monkeypatch.setattr(f"{Context.__module__}.all_modules", lambda t: [modules.steps_module(t)])
    faulty = Context(simulator(), TUNING)
    for case in small_cases(family):
        run(faulty, case)
    assert report in capfd.readouterr().err
