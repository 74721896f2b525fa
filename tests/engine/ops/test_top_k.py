"""`gemm` with `top_k`, and queries of one axis."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, Tensor, TensorInfo
from gemmserve.engine.ops import gemm
from tests.engine.expected import ROUNDINGS, centred, f32, pick, random_tensor, refused, spread

NARROW = {"dtype": "int8", "scale": 1 / 127}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([[1]], [[2, 3, 9]]),
        ([[1]], Tensor([[2, 3, 9]], 1, dtype="int8")),
        (Tensor([[1]], 1, dtype="int8"), Tensor([[2, 3, 9]], 1, dtype="int8")),
        (Tensor([[1]], 1, dtype="int8"), Tensor([[8, 3, 1]], [0.25, 1, 9], axis=1, dtype="int8")),
    ],
)
def test_scores_are_ranked_before_they_are_clamped_or_rounded(api, a, b):
    for stage, results in (
        ({"output": NARROW}, [127, 127]),
        ({"output": {"dtype": "int8", "scale": 100}}, [0, 0]),
        ({"output": "float32", "activation": {"max": 1}}, [1, 1]),
    ):
        best = api.gemm(a, b, top_k=2, **stage)
        assert best["indices"].data.tolist() == [[2, 1]]
        assert best["output"].data.tolist() == [results]


def test_a_curve_that_falls_ranks_by_its_results(engine):
    best = engine.gemm([[1]], [[2, -9, 3]], top_k=2, activation={"leaky_relu": -1})
    assert (best["indices"].data.tolist(), best["output"].data.tolist()) == ([[1, 2]], [[9, 3]])


def test_results_are_the_largest_of_the_whole_product(each_engine):
    rng = np.random.default_rng(0)
    for _ in range(25):
        a = random_tensor(rng, (4, 20), axis=pick(rng, None, 0))
        b = random_tensor(rng, (20, 50), axis=pick(rng, None, 1))
        output = pick(rng, "float32", NARROW, {"dtype": "int16", "scale": [1, 2, 3, 4], "axis": 0})
        stage = {"output": output, "rounding": pick(rng, *ROUNDINGS)}
        stage["activation"] = pick(rng, None, "relu6")
        whole, best = each_engine.gemm(a, b, **stage), each_engine.gemm(a, b, top_k=5, **stage)
        assert_array_equal(best["output"].data, np.sort(whole.data)[:, :-6:-1])
        assert_array_equal(best["output"].scale, whole.scale)
        reals = (centred(a) * spread(a, a.scale)) @ (centred(b) * spread(b, b.scale))
        assert_array_equal(best["indices"].data, np.argsort(-reals, kind="stable")[:, :5])


def requests():
    rng = np.random.default_rng(1)
    a, b, c = (rng.integers(-3, 4, shape).astype(f32) for shape in ((7, 6), (6, 40), (7, 40)))
    by_row, by_column = random_tensor(rng, (7, 6), axis=0), random_tensor(rng, (6, 40), axis=1)
    per_row = {"dtype": "int8", "scale": np.arange(1, 8), "zero_point": np.arange(7), "axis": 0}
    yield {"a": a, "b": b, "c": c, "output": per_row}
    yield {"a": a.T, "b": b, "c": c[0], "transpose_a": True}
    yield {"a": a, "b": by_column, "bias": c[0]}
    yield {"a": by_row, "b": random_tensor(rng, (6, 40)), "bias": list(range(40))}
    yield {"a": by_row, "b": by_column, "output": NARROW}
    yield {"a": a[:, None], "b": b}
    yield {"a": a[:2], "b": rng.random((7, 6, 40), f32)}


@pytest.mark.parametrize("fields", list(requests()))
@pytest.mark.parametrize("nbytes", [1, 500])
def test_blocks_of_rows_give_what_one_ranking_does(engine, monkeypatch, fields, nbytes):
    expected = engine.gemm(top_k=4, **fields)
    monkeypatch.setattr(gemm, "_SCORES_AT_ONCE", nbytes)
    for name, got in engine.configure("gemm", top_k=4, **fields).run().items():
        assert got.info == expected[name].info
        assert_array_equal(got.data, expected[name].data)


def test_the_scores_of_all_queries_need_not_fit_in_memory():
    rng = np.random.default_rng(2)
    rows = rng.standard_normal((5000, 64), f32)
    with Engine(devices="cpu", threads=2, max_scratch_size="4MiB") as engine:
        engine.weights.put("rows", rows, quantize="int8", axis=0)
        best = engine.gemm(rows[:1000], "rows", transpose_b=True, top_k=3)
    assert_array_equal(best["indices"].data[:, 0], np.arange(1000))


def test_more_scores_than_a_tensor_can_hold_are_allowed(engine):
    a, b = TensorInfo((20_000, 64)), TensorInfo((64, 200_000), "int8", 0.1)
    assert engine.validate("gemm", a=a, b=b, top_k=10)["indices"].shape == (20_000, 10)


def test_the_scales_of_all_blocks_count_as_scratch_memory(engine):
    a, b = TensorInfo((10_000, 1)), TensorInfo((1, 10_000_000), "int8", 0.1)
    with refused(None, "a scale for every channel", "too_large"):
        engine.validate("gemm", a=a, b=b, top_k=1)


def test_top_k_above_the_number_of_columns_gives_them_all(api):
    assert api.gemm([[1]], [[2, 9, 3]], top_k=10)["indices"].data.tolist() == [[1, 2, 0]]


def test_results_with_scales_of_their_own_cannot_be_ranked(engine):
    a, b = Tensor([[1]], 1, dtype="int8"), Tensor([[1, 2]], [1, 2], axis=1, dtype="int8")
    for output in (None, {"dtype": "int8", "scale": [1, 2], "axis": 1}):
        with refused("top_k", "float32"):
            engine.gemm(a, b, top_k=1, output=output)


def test_a_vector_gives_results_without_its_row(api):
    a, b = np.float32([1, 2]), np.arange(12, dtype=f32).reshape(2, 2, 3)
    assert_array_equal(api.gemm(a, b[0]).data, a @ b[0], strict=True)
    assert_array_equal(api.gemm(a, b, c=b[:, 0]).data, a @ b + b[:, 0], strict=True)
    assert api.gemm(a, b[0].T, transpose_b=True, top_k=2)["indices"].data.tolist() == [2, 1]
    y = api.gemm(a, b[0], output={"dtype": "int8", "scale": [1, 3, 4], "axis": 0})
    assert (y.data.tolist(), y.axis) == ([6, 3, 3], 0)
