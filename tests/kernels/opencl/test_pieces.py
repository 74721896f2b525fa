"""A long step is cut into several launches, which must give what one would."""

import numpy as np
import pytest

from gemmserve.kernels.backend import StopFlag, StoppedError
from gemmserve.kernels.opencl.runtime import binding, commands
from gemmserve.kernels.opencl.runtime.launch import ALL_LIVE, Launch, Live
from gemmserve.kernels.opencl.source.tiles import Tuning
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache, Expectation
from tests.kernels.test_extents import expectations

SMALL_FAMILIES = [name for name in FAMILIES if not name.endswith("_large")]


@pytest.fixture
def in_thirds(each_path, monkeypatch):
    monkeypatch.setattr(Tuning, "piece_work", 0.0)
    monkeypatch.setattr(Launch, "tasks_per_piece", lambda launch, tuning: launch.tasks // 3 + 1)


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_pieces_give_the_same_bytes(family, each_path, in_thirds):
    for case in map(FAMILIES[family].case, range(4)):
        executable = each_path.compile(case.program, Cache())
        Expectation(case).check(executable.run(case.inputs), executable.kernels)


def test_a_run_that_stops_half_way_keeps_its_stream(each_path, in_thirds, monkeypatch):
    case, stop = FAMILIES["network_classifier"].case(0), StopFlag()
    executable = each_path.compile(case.program, Cache())
    enqueue, launches = commands.start, []

    def stop_at_the_third(queue, launch):
        launches.append(launch)
        if len(launches) == 3:
            stop.set()
        return enqueue(queue, launch)

    monkeypatch.setattr(commands, "start", stop_at_the_third)
    idle = list(each_path.context.streams._idle)
    with pytest.raises(StoppedError):
        executable.run_timed([np.flip(array).copy() for array in case.inputs], stop)
    assert (len(launches), each_path.context.streams._idle) == (3, idle)
    Expectation(case).check(executable.run(case.inputs), executable.kernels)


def test_a_short_run_is_enqueued_without_waiting(each_path):
    executable = each_path.compile(FAMILIES["network_classifier"].case(0).program, Cache())
    with each_path.context.streams.borrow() as stream:
        assert not stream.bind(executable.schedule, ALL_LIVE).sizing.is_long


def test_launches_shrink_with_the_live_count(each_path):
    program = expectations("network_classifier")[0][0].case.program
    schedule = each_path.compile(program, Cache()).schedule
    (extent,) = set(program.extents.values())
    one_row = Live(program.extents, {extent: 1})
    alone = each_path.compile(program.resized(one_row.counts), Cache()).schedule
    assert [launch(one_row).tasks for launch in schedule.launches] == [
        launch(ALL_LIVE).tasks for launch in alone.launches
    ]


def test_sizes_that_return_give_the_same_bytes(each_path, monkeypatch):
    """Whether their launches were kept or not."""
    monkeypatch.setattr(binding, "_SIZES_KEPT", 2)
    runs = expectations("network_classifier")[0]
    executable = each_path.compile(runs[0].case.program, Cache())
    for run in (runs[index] for index in (0, 1, 0, -1, 1, -1, 0)):
        run.check(executable.run(run.case.inputs), executable.kernels)
