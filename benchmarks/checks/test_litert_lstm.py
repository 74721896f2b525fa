"""`qlstm` gives the bytes of LiteRT's integer LSTM, in every variant."""

import itertools

import numpy as np
import pytest

from examples.random_lstm import Variant, random_lstm
from gemmserve import Engine

VARIANTS = [Variant(*flags) for flags in itertools.product([False, True], repeat=4)]
CLIPS = {"cell_clip": 0.6, "projection_clip": 0.3}


@pytest.fixture(scope="module")
def engine():
    with Engine(devices="cpu", threads=2) as engine:
        yield engine


@pytest.mark.parametrize("clips", [{}, CLIPS], ids=["free", "clipped"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_equals_litert(engine, variant, clips):
    pytest.importorskip("ai_edge_litert")
    from benchmarks.peers.litert_lstm import LiteRtLstm

    # LiteRT reads the wrong peephole weights unless there are as many outputs as cells. From 16
    # cells on, its vector loop rounds their ties upward, unlike its own scalar loop.
    sizes = (15, 15) if variant.peephole else (37, 20)
    fields = random_lstm(variant, 200, 3, 29, *sizes, seed=VARIANTS.index(variant)) | clips
    litert, results = LiteRtLstm(fields), engine.qlstm(**fields)
    litert.run()
    for name, expected in litert.results().items():
        np.testing.assert_array_equal(results[name].data, expected, name)
    assert len(np.unique(results["output"].data)) > 40
