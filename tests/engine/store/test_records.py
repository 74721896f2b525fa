"""Weights and groups, as users store and read them."""

import numpy as np
import pytest

from gemmserve import GemmserveError, Tensor, TensorInfo
from tests.engine.store.common import GROUP, W, assert_same, code_of


def test_the_life_of_a_name(api):
    digest = api.weights.put("life", W)
    assert "life" in api.weights.list()
    assert_same(api.weights.get("life"), W)
    described = api.weights.describe("life")
    assert (described.name, described.digest, described.contents) == ("life", digest, W.info)
    a = np.uint8([[1, 1]])
    assert api.gemm(a, f"life@{digest}").data.tolist() == [[4, 4]]
    assert api.weights.put("life", Tensor(W.data)) != digest
    assert api.gemm(a, "life").data.tolist() == [[4, 6]]
    assert code_of(api.gemm, a, f"life@{digest}") == "digest_mismatch"
    api.weights.delete("life")
    assert code_of(api.gemm, a, "life") == code_of(api.weights.delete, "life") == "not_found"


def test_groups(api):
    digest = api.weights.put("group", GROUP)
    for key, tensor in api.weights.get("group").items():
        assert_same(tensor, GROUP[key])
    assert api.weights.describe("group").contents.keys() == GROUP.keys()
    assert_same(api.weights.get("group/layer/1.weight"), W)
    got = api.gemm(
        np.uint8([[1, 1]]), f"group/layer/1.weight@{digest}", bias=f"group@{digest}/bias"
    )
    assert got.data.tolist() == [[9, 10]]
    with pytest.raises(GemmserveError, match="did you mean bias"):
        api.gemm([[1]], "group/bais")
    with pytest.raises(GemmserveError, match="names a group"):
        api.gemm([[1]], "group")


def test_quantizing_a_group_leaves_vectors_alone(api):
    api.weights.put("mixed", {"w": [[1, -2], [0, 0]], "b": [0.5, 1]}, quantize="INT8", axis=0)
    stored = api.weights.get("mixed")
    assert_same(
        stored["w"], Tensor(np.int8([[64, -127], [0, 0]]), [np.float32(2) / 127, 1], axis=0)
    )
    assert stored["b"].dtype == np.float32


def test_very_many_scales(api):
    rows = Tensor(np.ones((5000, 2), np.int8), np.linspace(1, 2, 5000), axis=0)
    api.weights.put("rows", rows)
    assert_same(api.weights.get("rows"), rows)


def test_a_digest_covers_everything_but_the_name(engine):
    variants = [
        W,
        Tensor(W.data.view(np.uint8), W.scale, W.zero_point, 1),
        Tensor(W.data, W.scale, W.zero_point, 0),
        Tensor(W.data, W.scale, 0, 1),
        Tensor(W.data, 0.5, W.zero_point, 1),
        Tensor(W.data.T, W.scale, W.zero_point, 1),
        Tensor(W.data[None], W.scale, W.zero_point, 2),
        {"w": W},
        {"v": W},
    ]
    digests = [engine.weights.put("digest", variant) for variant in variants]
    assert len(set(digests)) == len(variants)
    assert engine.weights.put("another", W) == digests[0]


def test_memory_keeps_a_copy(engine):
    array = np.float32([[1]])
    engine.weights.put("copied", array)
    array[0] = 2
    assert engine.gemm([[1]], "copied").data == 1


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "é", "x" * 129, "a\n", "a b"])
def test_bad_names(api, name):
    assert code_of(api.weights.put, name, W) == "invalid"


def test_descriptions_compare_by_value():
    assert TensorInfo([2], "QASYMM8", 0.1, 3) == TensorInfo((2,), np.uint8, [0.1], [3], axis=0)
    assert TensorInfo([2], "u8", 0.1) != TensorInfo([2], "u8", 0.2)
