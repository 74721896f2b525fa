import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import GemmserveError, Tensor, TensorInfo
from tests.engine.expected import (
    ROUNDINGS,
    centred,
    f32,
    output_stage,
    pick,
    random_activation,
    random_output,
    random_tensor,
    spread,
)

BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((2, 3), (2, 1))]
BATCHES += [((2, 3, 2), (2, 1, 2)), ((1,), (1, 1))]


def shapes(rng):
    m, k, n = rng.integers(1, [9, 70, 20])
    a_batch, b_batch = pick(rng, *BATCHES)
    flags = {"transpose_a": pick(rng, False, True), "transpose_b": pick(rng, False, True)}
    a = (*a_batch, *((k, m) if flags["transpose_a"] else (m, k)))
    b = (*b_batch, *((n, k) if flags["transpose_b"] else (k, n)))
    return a, b, (*np.broadcast_shapes(a_batch, b_batch), m, n), flags


def upright(array, transposed):
    return array.swapaxes(-1, -2) if transposed else array


def maybe_stored(rng, engine, tensor):
    if pick(rng, False, True):
        return tensor
    engine.weights.put("b", tensor)
    return "b"


def test_float32(each_engine):
    rng = np.random.default_rng(0)
    for _ in range(40):
        a_shape, b_shape, shape, flags = shapes(rng)
        c_shape = pick(rng, (), shape[-1:], (shape[-2], 1), shape)
        a, b, c, bias = (
            rng.standard_normal(s, f32) for s in (a_shape, b_shape, c_shape, shape[-1])
        )
        alpha, beta = pick(rng, 1, 0.5, -2), pick(rng, 1, 0.25, 0)
        activation, bounds = random_activation(rng)
        got = each_engine.gemm(
            a,
            maybe_stored(rng, each_engine, b),
            c=c,
            bias=bias,
            alpha=alpha,
            beta=beta,
            activation=activation,
            **flags,
        )
        sums = upright(a, flags["transpose_a"]).astype(float) @ upright(b, flags["transpose_b"])
        assert got.dtype == f32
        assert_allclose(got.data, np.clip(alpha * sums + beta * c + bias, *bounds), atol=1e-4)


def test_8_bits(each_engine):
    rng = np.random.default_rng(1)
    for _ in range(80):
        a_shape, b_shape, shape, flags = shapes(rng)
        ta, tb = flags.values()
        a = random_tensor(rng, a_shape, axis=pick(rng, None, None, -1 if ta else -2))
        b = random_tensor(rng, b_shape, axis=pick(rng, None, -2 if tb else -1))
        bias = rng.integers(-5000, 5000, shape[-1], np.int32)
        (activation, bounds), rounding = random_activation(rng), pick(rng, *ROUNDINGS)
        operands = {"a": a, "b": maybe_stored(rng, each_engine, b), "bias": bias, **flags}
        sums = upright(centred(a), ta) @ upright(centred(b), tb) + bias
        assert_array_equal(each_engine.gemm(**operands).data, sums)
        got = each_engine.gemm(
            **operands, output=random_output(rng, shape), activation=activation, rounding=rounding
        )
        a_scale = upright(spread(a, a.scale), ta)[..., :1]
        b_scale = upright(spread(b, b.scale), tb)[..., :1, :]
        assert_array_equal(got.data, output_stage(sums, a_scale, b_scale, got, rounding, bounds))


def test_scoring_floats_against_int8(each_engine):
    rng = np.random.default_rng(2)
    rows, queries = rng.standard_normal((300, 48), f32), rng.standard_normal((5, 48), f32)
    rows[7], queries[3] = rows[200], 0  # a tie, and a row with no scale of its own
    each_engine.weights.put("rows", rows, quantize="int8", axis=0)
    stored = each_engine.weights.get("rows")
    assert_array_equal(stored.scale, np.abs(rows).max(1) / f32(127))
    assert_array_equal(stored.data, np.rint(rows / stored.scale[:, None]))

    scale = np.abs(queries).max(1, keepdims=True) / f32(127)
    scale[3] = 1
    sums = np.rint(queries / scale).astype(int) @ stored.data.T.astype(int)
    scores = sums.astype(f32) * (scale * stored.scale)
    assert_array_equal(each_engine.gemm(queries, "rows", transpose_b=True).data, scores)
    best = each_engine.gemm(queries, "rows", transpose_b=True, top_k=300)
    order = np.argsort(-scores, kind="stable")
    assert_array_equal(best["indices"].data, order)
    assert_array_equal(best["output"].data, np.take_along_axis(scores, order, 1))


def test_beta_of_zero_ignores_a_nan_in_c(api):
    assert api.gemm([[1, 2]], [[3], [4]], c=np.full((1, 1), np.nan), beta=0).data == [[11]]


def test_accumulators_can_be_sent_back(api):
    rng = np.random.default_rng(3)
    a, b = random_tensor(rng, (4, 30)), random_tensor(rng, (30, 20), axis=1)
    output = {"dtype": "int8", "scale": 0.2}
    again = api.requantize(api.gemm(a, b), output=output)
    assert_array_equal(again.data, api.gemm(a, b, output=output).data)


def test_accumulators_are_clamped_in_real_units(api):
    a, b = Tensor([[10]], 0.5, dtype="int8"), Tensor([[-3, 1, 9]], [1, 1, 0.25], axis=1, dtype="i8")
    assert api.gemm(a, b, activation="relu").data.tolist() == [[0, 10, 90]]
    assert api.gemm(a, b, activation="relu6").data.tolist() == [[0, 10, 48]]


def test_a_bias_saturates(each_engine):
    a, b = np.full((1, 40), 255, np.uint8), np.int8([[-128, 127]] * 40)
    got = each_engine.gemm(a, b, bias=[-2_147_268_881, 2_147_268_881])
    assert got.data.tolist() == [[-(2**31), 2**31 - 1]]


@pytest.mark.parametrize(("dtype", "depth"), [("uint8", 33025), ("int8", 65793)])
def test_the_deepest_safe_product_is_exact(engine, dtype, depth):
    extreme = 255 if dtype == "uint8" else -128
    a, b = np.full((1, depth), 255, np.uint8), np.full((depth, 1), extreme, dtype)
    assert engine.gemm(a, b).data == depth * 255 * extreme
    deeper = {"a": TensorInfo((1, depth + 1), "uint8"), "b": TensorInfo((depth + 1, 1), dtype)}
    with pytest.raises(GemmserveError, match=f"at most {depth} are safe"):
        engine.validate("gemm", **deeper)
