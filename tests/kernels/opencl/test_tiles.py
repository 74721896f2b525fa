"""Small cases would only ever reach a GPU's smallest tile, so each tile is forced in turn."""

import pytest

from gemmserve.kernels.buffers import FLOAT32, INT8
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.tuning.selftest import with_one_tile
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import Cache
from tests.kernels.opencl.devices import OPENCL_BACKENDS
from tests.kernels.test_steps import expectations

PRODUCTS = [name for name in FAMILIES if name.startswith(("gemm", "conv"))]


@pytest.mark.parametrize("name", OPENCL_BACKENDS)
@pytest.mark.parametrize("family", [name for name in PRODUCTS if "depthwise" not in name])
def test_every_tile(name, family):
    context = OPENCL_BACKENDS[name]().context
    if max(len(context.tuning.tiles(dtype)) for dtype in (FLOAT32, INT8)) == 1:
        pytest.skip("this context has one tile, which the step tests cover")
    for expectation in expectations(family):
        case = expectation.case
        dtypes = {step.input.dtype for step in case.program.steps}
        for tile in set.intersection(*(set(context.tuning.tiles(dtype)) for dtype in dtypes)):
            # Few units, so that a work-group that can takes many tiles.
            narrowed = with_one_tile(context, tile, units=3)
            executable = OpenClExecutable(narrowed, case.program, Cache())
            expectation.check(executable.run(case.inputs), executable.kernels)
