"""Exported transformers, the Attention operator, and ONNX Runtime's fused operators."""

from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import GemmserveError
from gemmserve.kernels.reference import ReferenceBackend
from tests.engine.importers.networks import Net, onnx_runtime
from tests.engine.jobs import job_for
from tests.serving import BorrowedDevice, engine_with

EXPORTS = {path.stem: path for path in sorted(Path(__file__).with_name("exports").iterdir())}
CONTRIB = {"domain": "com.microsoft"}


def feed_for(name, batch, tokens):
    random = np.random.default_rng(tokens)
    if name.startswith("stacked"):
        return {"x": random.standard_normal((batch, tokens, 16), np.float32)}
    lengths = tokens - np.arange(batch)[:, None] * 3 % tokens
    mask = (np.arange(tokens) < lengths).astype(np.int64)
    return {"x": random.integers(0, 30, (batch, tokens)), "mask": mask}


def infer(engine, feed, **options):
    return engine.infer("model", feed, **options)["y"].data


def program(engine, feed):
    return job_for(engine, "infer", model="model", inputs=feed).plan.program


def kinds(engine, feed):
    return Counter(type(step).__name__ for step in program(engine, feed).steps)


def check(engine, model, feed):
    engine.models.put("model", model)
    assert_allclose(infer(engine, feed), onnx_runtime(model, feed)[0], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_get_the_tuned_steps_at_any_size(engine, name):
    for batch, tokens in ((1, 1), (3, 19)):
        check(engine, EXPORTS[name].read_bytes(), feed := feed_for(name, batch, tokens))
    found = kinds(engine, feed)
    products, norms = (1, 1) if name.startswith("stacked") else (4, 3)
    assert (found["FloatAttention"], found["Gemm"], found["Normalize"]) == (1, products, norms)
    assert (
        max(len(getattr(step, "code", ())) for step in program(engine, feed).steps) < 16
    )  # no erf


@pytest.mark.parametrize("name", EXPORTS)
def test_batches_share_a_program_and_change_no_byte(engine, name):
    engine.models.put("model", EXPORTS[name])
    assert engine.models.describe("model").batched
    whole = infer(engine, feed := feed_for(name, 5, 9))
    parts = [{key: value[-rows:] for key, value in feed.items()} for rows in (1, 2, 3)]
    for part in parts:
        assert_array_equal(infer(engine, part), whole[-len(part["x"]) :])
    assert program(engine, parts[1]) is program(engine, parts[2])


@cache
def reference(name):
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        engine.models.put("model", EXPORTS[name])
        return infer(engine, feed_for(name, 3, 19))


def test_bytes_are_the_same_everywhere(each_engine):
    each_engine.models.put("model", EXPORTS[name := "bert-traced"])
    assert_array_equal(infer(each_engine, feed_for(name, 3, 19)), reference(name), strict=True)


@pytest.mark.parametrize("name", ["bert-traced", "bert-dynamo", "bert_eager-traced"])
def test_a_sequence_may_be_all_padding(engine, name):
    feed = feed_for(name, 2, 5)
    feed["mask"][1] = 0
    check(engine, EXPORTS[name].read_bytes(), feed)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_mask_may_only_be_infinite_downward(engine, value):
    model = attention(lambda net: net.input("mask", ("batch", 1, 1, 4)))
    feed = {"x": Net().normal(1, 2, 4, 4), "mask": np.float32([[[[0, -np.inf, 1, 0]]]])}
    check(engine, model, feed)
    with pytest.raises(GemmserveError, match="NaN") as caught:
        infer(engine, feed | {"mask": np.float32([[[[0, value, 1, 0]]]])})
    assert caught.value.field == "inputs.mask"


def test_tensors_within_a_pattern_can_be_asked_for_and_change_nothing(engine):
    model, feed = onnx.load(EXPORTS[name := "bert-traced"]), feed_for(name, 2, 5)
    names = [n.output[0] for n in model.graph.node if n.op_type in ("Softmax", "Erf", "Sqrt")]
    engine.models.put("model", EXPORTS[name])
    results = engine.infer("model", feed, outputs=["y", *names])
    assert_array_equal(results["y"].data, infer(engine, feed))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for name, theirs in zip(
        names, onnx_runtime(model.SerializeToString(), feed, names), strict=True
    ):
        assert_allclose(results[name].data, theirs, rtol=1e-4, atol=2e-5)


def attention(mask=None, factor=0.5, axis=-1, normed=True):
    """Over [batch, 2 heads, 4 tokens, 4], so that a wrong axis would still fit."""
    net = Net(("batch", 2, 4, 4))
    x = net.LayerNormalization("x", net.normal(4)) if normed else "x"
    q, k, v = (net.MatMul(x, net.normal(4, 4)) for _ in range(3))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), np.float32(factor))
    net.MatMul(net.Softmax(net.Add(scores, mask(net)) if mask else scores, axis=axis), v)
    return net.bytes()


def of_data(net, *axes):
    return net.ReduceMax("x", axes=axes)


@pytest.mark.parametrize(
    ("options", "tuned"),
    [
        ({}, True),
        ({"mask": lambda net: net.normal(4)}, True),
        ({"mask": lambda net: of_data(net, 1, 2)}, True),
        ({"mask": lambda net: net.Neg(net.Expand(of_data(net, 1, 2), [2, 4, 4]))}, True),
        ({"mask": lambda net: net.Add(of_data(net, 1, 2), net.normal(4, 1))}, False),
        ({"mask": lambda net: net.Expand(of_data(net, 1, 3), [2, 4, 4])}, False),
        ({"mask": lambda net: of_data(net, 2)}, False),
        ({"mask": lambda net: net.normal(4, 4)}, False),
        ({"factor": -0.5}, False),
        ({"factor": [[[0.5]], [[0.25]]]}, False),
        ({"axis": 2}, False),
        ({"normed": False}, False),
    ],
)
def test_attention_takes_the_tuned_step_only_where_that_is_right(engine, options, tuned):
    check(engine, attention(**options), feed := {"x": Net().normal(3, 2, 4, 4)})
    assert kinds(engine, feed)["FloatAttention"] == tuned
    assert engine.models.describe("model").batched


@pytest.mark.parametrize(
    ("axis", "other", "power", "tuned"),
    [(-1, -1, 2, True), (1, 1, 2, False), (-1, 1, 2, False), (-1, -1, 4, False)],
)
def test_only_a_layer_norm_is_taken_for_one(engine, axis, other, power, tuned):
    net = Net(("batch", 4, 4))
    centred = net.Sub("x", net.ReduceMean("x", axes=[axis]))
    variance = net.ReduceMean(net.Pow(centred, np.float32(power)), axes=[other])
    normed = net.Div(centred, net.Sqrt(net.Add(variance, np.float32(1e-3))))
    net.Add(net.Mul(net.normal(4), normed), net.normal(4, 1))
    check(engine, net.bytes(), feed := {"x": net.normal(3, 4, 4)})
    assert kinds(engine, feed)["Normalize"] == tuned


@pytest.mark.parametrize("causal", [0, 1])
def test_the_attention_operator_with_groups_of_heads(engine, causal):
    net = Net(("batch", 5, 16), opset=23)
    k, v = (net.MatMul("x", net.normal(16, 8, deviation=0.3)) for _ in range(2))
    net.Attention("x", k, v, q_num_heads=4, kv_num_heads=2, is_causal=causal)
    check(engine, net.bytes(), feed := {"x": net.normal(3, 5, 16)})
    assert kinds(engine, feed)["FloatAttention"] == (not causal)
    assert engine.models.describe("model").batched


@pytest.mark.parametrize("lengths", [True, False])
def test_onnx_runtimes_fused_operators(engine, lengths):
    net = Net(("batch", "tokens"), np.int32)
    mask, vector = net.input("mask", ("batch", "tokens"), np.int32), lambda: net.normal(16)
    tables = net.normal(30, 16), net.normal(24, 16), net.normal(2, 16)
    x = net.EmbedLayerNormalization("x", mask, *tables, vector(), vector(), mask, **CONTRIB)
    net.nodes[-1].output.append("lengths")
    weights = net.normal(16, 48, deviation=0.2), net.normal(48)
    y = net.Attention(x, *weights, "lengths" if lengths else mask, num_heads=2, **CONTRIB)
    y = net.SkipLayerNormalization(y, x, vector(), vector(), vector(), **CONTRIB)
    y = net.FastGelu(net.BiasGelu(y, vector(), **CONTRIB), vector(), **CONTRIB)
    net.QuickGelu(net.Gelu(y, **CONTRIB), **CONTRIB)
    feed = {name: array.astype(np.int32) for name, array in feed_for("bert", 3, 7).items()}
    check(engine, net.bytes(), feed)
    assert kinds(engine, feed)["FloatAttention"] == 1 and engine.models.describe("model").batched


def of_the_batch(net, *lengths):
    return net.Concat(net.Shape("x", end=1), lengths, axis=0)


@pytest.mark.parametrize(
    "mask",
    [
        lambda net: net.Add(net.Expand(of_data(net, 1, 2), [4, 4]), np.ones((4, 4), np.float32)),
        lambda net: net.Tile(net.Expand(net.normal(4), of_the_batch(net, 1, 2, 4)), [1, 1, 2, 1]),
        lambda net: net.Expand(
            net.Expand(net.Softmax(net.normal(4)), [1, 1, 4, 4]), of_the_batch(net, 1, 4, 4)
        ),
    ],
)
def test_one_row_takes_the_tuned_step_only_if_many_do(engine, mask):
    check(engine, attention(mask), feed := {"x": Net().normal(3, 2, 4, 4)})
    assert engine.models.describe("model").batched
    assert_array_equal(infer(engine, {"x": feed["x"][:1]}), infer(engine, feed)[:1])


@pytest.mark.parametrize(
    ("root", "one", "tuned"),
    [(1.41421, 1, True), (np.float16(2**0.5), 1, True), (2**0.5, 1.0005, False)],
)
def test_only_a_gelu_is_taken_for_one(engine, root, one, tuned):
    net = Net((1, 50))
    rising = net.Add(net.Erf(net.Div("x", np.float32(root))), np.float32(one))
    net.Mul(net.Mul("x", rising), np.float32(0.5))
    check(engine, net.bytes(), feed := {"x": abs(net.normal(1, 50))})
    assert kinds(engine, feed)["Pointwise"] == tuned
