"""The backends that tests run on."""

from collections import Counter, defaultdict
from functools import cache, partial

import pytest

from gemmserve.kernels.cpu import CpuBackend, available_isas
from tests.kernels.opencl.devices import LEFT_OUT, OPENCL_BACKENDS


def backend_makers():
    """By test id. A backend is made only if a selected test needs it."""
    makers = {f"cpu-{isa}": partial(CpuBackend, threads=1, isa=isa) for isa in available_isas()}
    makers["cpu-threads"] = partial(CpuBackend, threads=3)
    return makers | OPENCL_BACKENDS


BACKENDS = {name: cache(make) for name, make in backend_makers().items()}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


def pytest_terminal_summary(terminalreporter):
    """Says which tests were skipped for lack of a driver or a tool, and why."""
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        if reason := report.longrepr[-1].partition(LEFT_OUT)[2]:
            files_by_reason[reason][report.nodeid.partition("::")[0]] += 1
    for reason, files in files_by_reason.items():
        terminalreporter.write_line(f"{files.total()} tests were {LEFT_OUT}{reason}", yellow=True)
        for file, count in sorted(files.items()):
            terminalreporter.write_line(f"{count:6} in {file}")
