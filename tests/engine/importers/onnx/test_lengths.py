"""Dynamic axes: a guess at their lengths refuses no model, and batching is claimed rightly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto

from gemmserve import GemmserveError
from tests.engine.importers.networks import Net, onnx_runtime, refusal, run


def test_frames_are_averaged_in_pairs(api):
    net = Net(("frames", 1))
    net.ReduceMean(net.Reshape("x", [-1, 2, 1]), axes=[1], keepdims=0)
    assert run(api, net.bytes(), [[1], [3], [5], [7]]).tolist() == [[2], [6]]
    info = api.models.describe("model")
    assert info.steps and not info.batched and info.outputs["y"].shape[0] == -1
    with pytest.raises(GemmserveError, match="reshaped") as caught:
        api.infer("model", {"x": [[1], [3], [5]]})
    assert (caught.value.code, caught.value.field) == ("invalid", "inputs")


# Each has the shape that it declares, one that it takes, and its nodes.
PARTICULAR = {
    "a batch of 7": (("n", 2), (7, 2), lambda net: net.Reshape("x", [7, 2])),
    "a multiple of 13": ((1, "t"), (1, 26), lambda net: net.Reshape("x", [-1, 13])),
    "a late slice": ((1, "t"), (1, 5002), lambda net: net.Slice("x", [5000], [5002], [1])),
    "a late row": (("n", 1), (5001, 1), lambda net: net.Gather("x", np.int64(5000))),
    "a short reversal": ((1, "t"), (1, 5), lambda net: net.Slice("x", [-1], [-9999], [1], [-1])),
    "a long hop": (
        (1, 1, "t"),
        (1, 1, 5000),
        lambda net: net.MatMul(
            net.MaxPool("x", kernel_shape=[1], strides=[1000]), net.normal(5, 2)
        ),
    ),
    "a wide window": ((1, 1, "t"), (1, 1, 5000), lambda net: net.Conv("x", net.normal(1, 1, 5000))),
    "many axes": (("n", *"abcd"), (1, 2, 2, 2, 2), lambda net: net.Relu("x")),
    "a mask of the plane": (
        (1, 3, "h", "w"),
        (1, 3, 4, 4),
        lambda net: net.Add("x", net.ConstantOfShape(net.Mul(net.Shape("x"), [9, 1, 1, 1]))),
    ),
}


@pytest.mark.parametrize("name", PARTICULAR)
def test_a_model_that_needs_particular_lengths_is_stored_described_and_run(server, name):
    declared, shape, build = PARTICULAR[name]
    build(net := Net(declared))
    x = net.normal(*shape)
    [expected] = onnx_runtime(net.bytes(), {"x": x}, optimize=False)
    assert_allclose(run(server.client, net.bytes(), x), expected, atol=1e-3, strict=True)
    described = server.client.models.describe("model").outputs["y"].shape
    if len(described) == expected.ndim:
        assert all(n in (-1, length) for n, length in zip(described, expected.shape, strict=True))
    for path in ("", "/config", "/ready"):
        assert server.http.get(f"/v2/models/model{path}").status_code == 200


FAULTS = {
    "channels": lambda net, x: net.Conv(x, net.normal(1, 5, 1, 1)),
    "groups": lambda net, x: net.Conv(x, net.normal(1, 3, 1, 1), group=0),
    "broadcast": lambda net, x: net.Add(x, net.normal(2, 1, 1)),
    "differ": lambda net, x: net.Concat(x, net.conv(x, 3, 4), axis=2),
}


@pytest.mark.parametrize("word", FAULTS)
def test_a_fault_that_no_length_would_cure_is_refused(engine, word):
    net = Net(("batch", 3, "height", "width"))
    FAULTS[word](net, net.MaxPool("x", kernel_shape=[3, 3]))
    assert word in refusal(engine, net, "invalid")


def half_the_batch(net):
    half = net.Div(net.Gather(net.Shape("x"), np.int64(0)), np.int64(2))
    net.Mul("x", net.Cast(half, to=TensorProto.FLOAT))


def a_tenth_of_the_batch(net):
    rows = net.Cast(net.Gather(net.Shape("x"), np.int64(0)), to=TensorProto.FLOAT)
    tenth = net.Cast(net.Mul(rows, np.float32(0.1)), to=TensorProto.INT64)
    net.Add("x", net.Cast(tenth, to=TensorProto.FLOAT))


@pytest.mark.parametrize(
    "build", [half_the_batch, a_tenth_of_the_batch, lambda net: net.Squeeze("x")]
)
def test_rows_that_depend_on_the_size_of_the_batch_are_never_regrouped(engine, build):
    build(net := Net(("batch", 1, 3)))
    engine.models.put("model", net.bytes())
    assert not engine.models.describe("model").batched
    for rows in (6, 5, 4, 2, 1, 3, 12):
        x = net.normal(rows, 1, 3)
        [expected] = onnx_runtime(net.bytes(), {"x": x}, optimize=False)
        assert_allclose(engine.infer("model", {"x": x})["y"].data, expected, strict=True)
