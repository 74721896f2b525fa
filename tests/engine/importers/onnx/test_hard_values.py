"""Values that have no right answer fail their request, and hard ones get the right one."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from gemmserve import GemmserveError
from gemmserve.engine.graph.budget import FoldBudget
from gemmserve.engine.graph.operations.elementwise.formula_table import DEFINITIONS
from gemmserve.engine.graph.operations.elementwise.formulas import Formula
from gemmserve.engine.importers.onnx.nodes import OUT_OF_SCOPE
from gemmserve.engine.importers.onnx.operators import OPERATORS
from tests.engine.importers.networks import Net, onnx_runtime, refusal, run

LEAST, MOST = -(2**31), 2**31 - 1
TABLE = np.arange(12).reshape(3, 4)
INTEGERS = (np.uint8, np.int8, np.uint16, np.int16, np.int32)

# Each has a row of int64 that it takes, one that it must refuse, and a word of the complaint.
EDGES = {
    "Add": (lambda net: net.Add("x", [5]), [MOST - 5, LEAST], [MOST - 4, 0], "int32"),
    "Sub": (lambda net: net.Sub([-5], "x"), [MOST - 4, -9], [MOST - 3, 0], "int32"),
    "Mul": (lambda net: net.Mul("x", "x"), [46340, -46340], [65536, 0], "int32"),
    "Neg": (lambda net: net.Neg("x"), [MOST, LEAST + 1], [LEAST, 0], "int32"),
    "Abs": (lambda net: net.Abs("x"), [MOST, LEAST + 1], [LEAST, 0], "int32"),
    "Div": (lambda net: net.Div([LEAST], "x"), [1, -7], [1, -1], "divide"),
    "Div by 0": (lambda net: net.Div([7], "x"), [2, -2], [1, 0], "divide"),
    "Mod": (lambda net: net.Mod([7], "x"), [3, -3], [1, 0], "divide"),
    "Pow": (lambda net: net.Pow([-2], "x"), [31, 0], [32, 1], "power"),
    "Pow of 1": (lambda net: net.Pow("x", [1001]), [-1, 1], [2, 0], "power"),
    "ReduceSum": (lambda net: net.ReduceSum("x", [1]), [2**29, -5], [MOST, 1], "int32"),
    "ReduceMean": (lambda net: net.ReduceMean("x", [1]), [-12, 5], [MOST, 1], "int32"),
    "ReduceProd": (lambda net: net.ReduceProd("x", [1]), [2**15, -9], [2**16, 2**16], "int32"),
    "CumSum": (lambda net: net.CumSum("x", np.int64(1)), [2**29, -5], [LEAST, -1], "int32"),
    "Cast": (
        lambda net: net.Cast(net.Cast("x", to=TensorProto.FLOAT), to=TensorProto.INT64),
        *([LEAST, MOST - 127], [0, MOST], "int32"),
    ),
    "Gather": (lambda net: net.Gather(TABLE, "x"), [2, -3], [0, 3], "index"),
    "Gather before": (lambda net: net.Gather(TABLE, "x"), [0, -1], [-4, 0], "index"),
    "GatherElements": (lambda net: net.GatherElements(TABLE, "x"), [2, -3], [3, 0], "index"),
    "GatherND": (lambda net: net.GatherND(TABLE, "x"), [-3, 3], [0, 4], "index"),
}


def hard_integers(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.int64([0, 1, -1, 3, -7, 100, least, least + 1, most - 1, most]).astype(dtype)


@pytest.mark.parametrize("name", EDGES)
def test_an_int64_is_right_or_fails_the_request(engine, name):
    build, good, bad, word = EDGES[name]
    build(net := Net(("batch", 2), np.int64, opset=18))
    model, x = net.bytes(dtype=np.int64), np.int64([good])
    assert_array_equal(run(engine, model, x), onnx_runtime(model, {"x": x})[0], strict=True)
    with pytest.raises(GemmserveError, match=word) as caught:
        engine.infer("model", {"x": np.int64([good, bad, good])})
    field = "inputs.x" if word == "index" else "inputs"
    assert (caught.value.code, caught.value.field) == ("invalid", field)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_as_data_and_as_constants(engine, dtype):
    x, net = hard_integers(dtype), Net((10,), dtype)
    both = (net.Sub(net.Mul(net.Sum(one, one, one), one), dtype([100])) for one in ("x", x))
    net.Concat(*both, axis=0)
    expected = (x + x + x) * x - dtype(100)
    assert_array_equal(run(engine, net.bytes(dtype=dtype), x), np.tile(expected, 2))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_reduced_and_cast_alike_as_data_and_as_constants(engine, dtype):
    x, net, parts = hard_integers(dtype), Net((10,), dtype, opset=18), []
    for one in ("x", x):
        wide = net.Cast(one, to=TensorProto.INT32)
        parts += [net.ReduceSum(wide), net.ReduceProd(net.BitwiseOr(wide, np.int32([1])))]
        others = [net.CastLike(one, other(0)) for other in (*INTEGERS, np.bool_, np.float32)]
        others += [net.ReduceMax(one), net.ReduceMin(one)]
        parts += [net.Cast(other, to=TensorProto.INT32) for other in others]
    net.Concat(*parts, axis=0)
    assert_array_equal(*np.split(run(engine, net.bytes(dtype=np.int32), x), 2))


def test_sines_are_close_up_to_their_limit(engine):
    net = Net((2, 4000))
    net.Concat(net.Sin("x"), net.Cos("x"), axis=0)
    x = net.random.uniform(-1, 1, (2, 4000)).astype(np.float32) * np.float32([[7], [2**20]])
    exact = np.concatenate([f(x.astype(np.float64)) for f in (np.sin, np.cos)])
    assert_allclose(run(engine, net.bytes(), x), exact, rtol=0, atol=1.2e-7)
    with pytest.raises(GemmserveError, match="sine"):
        engine.infer("model", {"x": x * 2})


SPECIAL = np.float32([0, -0.0, 1, -1, 0.1, -2.5, 3, 1e-41, -7e5, 3e-7, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Pow", "Less"])
def test_constants_fold_to_the_bytes_that_a_device_gives(engine, op):
    net = Net((len(SPECIAL), 1))
    other = np.delete(SPECIAL, 7) if op == "Mod" else SPECIAL  # its quotients would overflow
    both = [getattr(net, op)(first, other) for first in ("x", SPECIAL[:, None])]
    net.Concat(*(net.Cast(one, to=TensorProto.FLOAT) for one in both), axis=0)
    computed, folded = np.split(run(engine, net.bytes(), SPECIAL[:, None]).view(np.int32), 2)
    assert_array_equal(computed, folded)


@pytest.mark.parametrize("name", ["negate", "abs", "floor", "ceil", "round", "sqrt", "reciprocal"])
def test_a_formula_and_its_twin_for_constants_agree(monkeypatch, name):
    def folded():
        return Formula(name).evaluate([SPECIAL], FoldBudget(1 << 20))[0]

    by_twin = folded()
    monkeypatch.setitem(DEFINITIONS, name, replace(DEFINITIONS[name], on_host=None))
    assert folded().tobytes() == by_twin.tobytes()


@pytest.mark.parametrize("name", [n for n, d in DEFINITIONS.items() if d.integers and d.on_host])
def test_an_integer_formula_and_its_twin_give_or_refuse_the_same(monkeypatch, name):
    def outcome(operands):
        try:
            [result] = Formula(name).evaluate(operands, FoldBudget(1 << 20))
        except GemmserveError as error:
            return error.code
        return result.dtype, result.tolist()

    rows = list(map(hard_integers, INTEGERS))
    if name in ("negate", "abs", "not"):
        cases = [[x] for x in rows]
    else:  # a divisor of 0 or -1 may be refused, so each is on its own
        cases = [[x[:, None], y] for x in rows for y in np.split(x, [1, 2, 3])]
    by_twin = list(map(outcome, cases))
    monkeypatch.setitem(DEFINITIONS, name, replace(DEFINITIONS[name], on_host=None))
    assert list(map(outcome, cases)) == by_twin


def test_float_remainders_are_exact(engine):
    net = Net((2, 2000))
    net.Mod(net.Gather("x", np.int64(0)), net.Gather("x", np.int64(1)), fmod=1)
    x = np.float32(net.normal(2, 2000) * 2.0 ** net.random.integers(-55, 55, (2, 2000)))
    assert_array_equal(run(engine, net.bytes(), x), np.fmod(*x))


def test_floats_beyond_an_integer_type_are_cast_alike_as_data_and_as_constants(engine):
    x = np.float32([np.nan, np.inf, -1e20, 300.7, -0.9, -129.5])
    for dtype, expected in (
        (np.int32, [0, MOST, LEAST, 300, 0, -129]),
        (np.uint8, [0, 255, 0, 44, 0, 127]),
    ):
        net = Net(x.shape)
        net.Concat(*(net.CastLike(one, dtype(0)) for one in ("x", x)), axis=0)
        assert run(engine, net.bytes(dtype=dtype), x).tolist() == expected * 2


def test_many_constant_indices_are_checked_on_the_device(engine):
    def picking(last):
        net = Net(("batch", 3))
        net.Gather("x", np.int64([*[1] * 70_000, last]), axis=1)
        return net.bytes()

    x = np.float32([[4, 5, 6]])
    assert run(engine, picking(-1), x)[0, -2:].tolist() == [5, 6]
    assert engine.models.describe("model").batched
    with pytest.raises(GemmserveError, match="index"):
        run(engine, picking(3), x)


def test_large_constants_that_depend_on_a_length_are_left_to_the_device(engine):
    net = Net((1, "length"))
    length, zero, one = net.Gather(net.Shape("x"), np.int64(1)), np.int64(0), np.int64(1)
    places = net.Range(zero, length, one)
    causal = net.Where(net.Less(net.Unsqueeze(places, [1]), places), np.float32(0), np.float32(1))
    net.MatMul("x", causal)
    x = np.ones((1, 700), np.float32)
    assert_array_equal(run(engine, net.bytes(), x)[0], np.arange(700, 0, -1))


@pytest.mark.parametrize(("compared", "batched"), [(-1, True), (0, True), (1, False), (9, False)])
def test_a_comparison_of_the_batch_keeps_batching_only_if_no_size_changes_it(
    engine, compared, batched
):
    net = Net(("batch", 2))
    same = net.Equal(net.Gather(net.Shape("x"), np.int64(0)), np.int64(compared))
    net.Where(same, np.float32(0), "x")
    engine.models.put("model", net.bytes())
    assert engine.models.describe("model").batched == batched


def test_what_is_out_of_scope_is_refused_with_its_nodes_and_the_reason(engine):
    net = Net()
    net.Relu(net.SequenceAt(net.If(net.NonZero(net.StringConcat("x", "x"))), [0]))
    message = refusal(engine, net, "unsupported")
    assert all(f"'{node.name}'" in message for node in net.nodes[:4])
    assert all(kind in message for kind in OUT_OF_SCOPE)
    assert not set(" ".join(OUT_OF_SCOPE.values()).split()) & set(OPERATORS)
    (net := Net()).Cast(net.Cast("x", to=TensorProto.STRING), to=TensorProto.FLOAT)
    assert "strings" in refusal(engine, net, "unsupported")


@pytest.mark.parametrize("level", [np.uint8(7), np.int16(7), np.uint16(7)])
def test_nan_is_quantized_only_if_that_is_allowed(engine, level):
    net = Net((2,))
    net.QuantizeLinear(net.Neg("x"), np.float32(1), level)
    engine.models.put("model", net.bytes(dtype=level.dtype))
    feed = {"x": np.float32([np.nan, -1])}
    lowest = np.iinfo(level.dtype).min
    assert engine.infer("model", feed, allow_nan=True)["y"].data.tolist() == [lowest, 8]
    with pytest.raises(GemmserveError, match="NaN"):
        engine.infer("model", feed)


def padded_often(net, weights):
    for _ in range(60):
        weights = net.Pad(weights, [1] * 8 + [-1] * 8)
    return weights


def summed_often(net, weights):
    return net.Sum(weights, *[net.constant(net.normal(2, 1))] * 1000)


@pytest.mark.parametrize("derive", [padded_often, summed_often])
def test_weights_that_few_nodes_derive_in_very_many_turns_are_refused(engine, derive):
    net = Net((2,))
    net.Add("x", derive(net, net.DequantizeLinear(np.ones([2] * 8, np.int8), np.float32(1))))
    assert "derive" in refusal(engine, net, "too_large")


def test_a_scalar_is_not_resized(engine):
    (net := Net(())).Resize("x")
    assert "scales" in refusal(engine, net, "invalid")
