"""The model benchmark tells saturation from rounding, and saves what it measured."""

import json

import numpy as np
import pytest

from benchmarks.models import compare
from benchmarks.peers.whole_models import PROBE_STEP, onnx_runtime, probe
from gemmserve import Engine


@pytest.mark.parametrize("qdq", [False, True])
@pytest.mark.parametrize(("steps", "share"), [(1, 0), (2, 1)])
def test_a_peer_may_be_one_step_off(qdq, steps, share):
    def build(model, x, threads):
        exact = onnx_runtime(model, x, threads, precise=True)()
        assert len(np.unique(exact)) > 50
        return lambda: exact + steps * PROBE_STEP

    with Engine(devices="cpu", threads=1) as engine:
        assert compare.saturation(engine, build, qdq, 1) == pytest.approx(share, abs=1e-3)


def test_a_run_gives_peers_both_forms(tmp_path, capsys):
    (model := tmp_path / "small.onnx").write_bytes(probe(qdq=False)[0])
    (tmp_path / "small-qdq.onnx").write_bytes(probe(qdq=True)[0])
    flags = f"--peers ort-precise --rounds 1 --profile --json {tmp_path}/figures.json"
    [result] = compare.run(compare.parse([str(model), *flags.split()]))
    assert [peer.name for peer in result.peers] == ["ort-precise", "ort-precise-qdq"]
    assert "1×14×14×64" in capsys.readouterr().out
    [case] = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert (case["shape"], case["right"]) == ("small", True) and case["ratio"] > 0
