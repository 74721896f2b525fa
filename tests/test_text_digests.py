"""Every instruction set gives the committed answers. `make test-arm` runs this file too, so it
needs nothing of the service."""

import pytest

from gemmserve import Engine
from gemmserve.kernels.cpu import available_isas
from tests.text_digests import CASES, committed, digest


@pytest.fixture(scope="module", params=available_isas())
def engine(request):
    with Engine(devices="cpu", cpu_isa=request.param, threads=1) as engine:
        yield engine


@pytest.mark.parametrize("case", CASES)
def test_a_text_model_gives_its_committed_answers(engine, case):
    assert digest(engine, case) == committed(case)
