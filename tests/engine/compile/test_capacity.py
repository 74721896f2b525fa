"""Many sizes share a few programs, and give what a program of their own size would."""

from typing import ClassVar

import numpy as np
import pytest

from examples.random_lstm import Variant, random_lstm
from gemmserve import GemmserveError, Tensor, TensorInfo
from gemmserve.engine.compile.builder import Value
from gemmserve.engine.compile.operator import Lowered, Operand, Operator
from gemmserve.kernels.cpu import CpuBackend
from gemmserve.kernels.steps import Softmax
from tests.engine.expected import random_tensor
from tests.engine.faults import ScriptedDevice
from tests.engine.importers.networks import Net, float_model, images, quantized_model
from tests.engine.jobs import job_for
from tests.serving import engine_with

CPU = CpuBackend(threads=1)
RNG = np.random.default_rng(0)
BYTES = {"dtype": "uint8", "scale": 0.3, "zero_point": 100}
LSTM = random_lstm(Variant(peephole=True, projection=True), 1, 20, features=5, cells=6, outputs=4)
STATES = {name: LSTM.pop(name) for name in ("output_state_in", "cell_state_in")}
STEP = Tensor((sequence := LSTM.pop("input")).data[0], sequence.scale, sequence.zero_point)


def floats(*shape):
    return Tensor(RNG.standard_normal(shape, np.float32))


def integers(*shape, **options):
    return random_tensor(RNG, shape, **options)


# An operator, its tensors of 20 rows, and its other fields.
REQUESTS = {
    "float product": ("gemm", {"a": floats(20, 9)}, {"b": floats(9, 5), "activation": "tanh"}),
    "stacked product": ("gemm", {"a": integers(20, 2, 3, 9)}, {"b": integers(2, 9, 5)}),
    "product with a stored c": ("gemm", {"a": floats(20, 9)}, {"b": floats(9, 5), "c": "row"}),
    "scores": ("gemm", {"a": floats(20, 9)}, {"b": integers(9, 7, axis=1), "top_k": 2}),
    "conv": (
        "conv",
        {"input": integers(20, 4, 5, 3)},
        {"weights": integers(6, 4, 3, 3, axis=0), "pads": 1, "output": BYTES},
    ),
    "quantize": ("requantize", {"input": floats(20, 3)}, {"output": BYTES}),
    "dequantize by channel": (
        "requantize",
        {"input": integers(20, 3, 2, axis=1)},
        {"output": {"dtype": "float32"}},
    ),
    "reduce": ("reduce", {"input": integers(20, 3, 2)}, {"axis": 1}),
    "lstm step": ("qlstm", {"input": STEP, **STATES}, LSTM),
}


def first(count, tensors):
    return {n: Tensor(t.data[:count], t.scale, t.zero_point, t.axis) for n, t in tensors.items()}


def described(results):
    return {name: (tensor.info, tensor.data.tobytes()) for name, tensor in results.items()}


@pytest.mark.parametrize("kind", REQUESTS)
def test_an_operator_compiles_once_for_each_capacity(backend, kind):
    operator, rows, others = REQUESTS[kind]
    with engine_with(device := ScriptedDevice(backend)) as engine:
        engine.weights.put("row", floats(5))
        whole = engine._run(operator, rows | others)
        for count in (5, 3, 16, 2, 1, 4, 11):
            got = engine._run(operator, first(count, rows) | others)
            assert described(got) == described(first(count, whole))
        assert [bool(program.extents) for program in device.script.compiled] == [0, 1, 1, 0]


@pytest.mark.parametrize("form", [None, "QDQ"])
def test_a_network_compiles_a_handful_of_times_for_64_batch_sizes(backend, form):
    net = Net(("batch", 3, 6, 5))
    x = net.MaxPool(net.Relu(net.conv("x", 3, 8, (3, 3))), kernel_shape=[2, 2])
    x = net.Relu(net.Add(net.conv(x, 8, 8, (3, 3)), x))
    net.Softmax(net.linear(net.Flatten(net.GlobalAveragePool(x)), 8))
    model, x = (
        (quantized_model("resnet"), images(64)) if form else (net.bytes(), net.normal(64, 3, 6, 5))
    )
    with engine_with(device := ScriptedDevice(backend)) as engine:
        engine.models.put("m", model)
        function = engine.configure("infer", model="m", inputs={"x": TensorInfo(x.shape)})
        whole = function.run(inputs={"x": x}).data
        device.script.compiled.clear()
        for count in np.random.default_rng(1).permutation(64)[:: 4 if form else 1] + 1:
            got = engine.infer("m", {"x": x[:count]})["y"].data
            assert (got.shape, got.tobytes()) == (whole[:count].shape, whole[:count].tobytes())
        assert len(device.script.compiled) <= 5


@pytest.mark.parametrize("name", ["mobilenet", "squeezenet", "inception", "densenet", "gated"])
@pytest.mark.parametrize("make", [float_model, quantized_model])
def test_every_kind_of_network_shares_its_programs(name, make):
    assert programs_for_five_sizes(make(name), images(6)) == 3


@pytest.mark.parametrize("kind", ["border", "quantized sum", "quantized residual"])
def test_constants_that_repeat_for_each_row_share_programs(backend, kind):
    net = Net(("batch", 3, 2, 2))

    def rounded(x):
        levels = np.float32(0.05), np.uint8(128)
        return net.DequantizeLinear(net.QuantizeLinear(x, *levels), *levels)

    if kind == "border":
        net.Pad("x", [0, 1, 0, 2, 0, 0, 1, 0], np.float32(7))
    else:
        x = rounded("x")
        if kind == "quantized residual":
            x = rounded(net.Conv(x, rounded(net.normal(3, 3, 1, 1))))
        rounded(net.Add(x, rounded(net.normal(3, 1, 2))))
    assert programs_for_five_sizes(net.bytes(), net.normal(6, 3, 2, 2), backend) == 3


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("squeezed", [False, True])
def test_arithmetic_on_two_tensors_shares_its_programs(op, squeezed):
    net = Net(("batch", 3, 2, 2))
    getattr(net, op)(net.GlobalAveragePool("x") if squeezed else net.Tanh("x"), "x")
    assert programs_for_five_sizes(net.bytes(), net.normal(6, 3, 2, 2)) == 3


def programs_for_five_sizes(model, x, backend=CPU):
    with engine_with(device := ScriptedDevice(backend)) as engine:
        engine.models.put("m", model)
        whole = engine.infer("m", {"x": x})["y"].data
        for count in (2, 5, 3, 4):
            assert (
                engine.infer("m", {"x": x[:count]})["y"].data.tobytes() == whole[:count].tobytes()
            )
        return len(device.script.compiled)


def test_a_size_that_a_model_does_not_take_is_still_refused(engine):
    fixed, reshaped, added, joined = Net((4, 2)), *(Net(("batch", 2)) for _ in range(3))
    fixed.Relu("x")
    added.Add("x", np.ones((4, 2), np.float32))
    joined.Concat("x", np.ones((4, 2), np.float32), axis=1)
    reshaped.Relu(reshaped.Reshape("x", [4, 2]))
    for net in (fixed, reshaped, added, joined):
        engine.models.put("four", net.bytes())
        engine.infer("four", {"x": np.ones((4, 2), np.float32)})
        with pytest.raises(GemmserveError) as caught:
            engine.infer("four", {"x": np.ones((3, 2), np.float32)})
        assert caught.value.field.startswith("inputs")


def test_stored_rows_fit_only_their_own_number(engine):
    engine.weights.put("four-rows", np.ones((4, 1)))
    for run in (
        lambda x: engine.concat([x, "four-rows"], axis=1),
        lambda x: engine.gemm(x, [[1]], c="four-rows"),
    ):
        run(np.ones((4, 1)))
        with pytest.raises(GemmserveError):
            run(np.ones((3, 1)))


def test_rows_that_affect_each_other_keep_their_own_programs(engine):
    for rows in (2, 3, 4):
        total = engine.reduce(np.ones((rows, 2), np.uint8), axis=0)
        assert total.data.ravel().tolist() == [rows, rows]


def test_a_new_size_follows_replaced_weights(engine):
    for value, sizes in ((2, (2, 3)), (5, (4, 3, 2))):
        engine.weights.put("shared", [[float(value)]])
        for rows in sizes:
            assert engine.gemm(np.ones((rows, 1)), "shared").data.tolist() == [[value]] * rows


@pytest.mark.parametrize(
    ("limit", "flag"),
    [
        ({"max_output_size": 4 * 100 * 6}, "--max-output-size"),
        ({"max_operations": 2 * 100 * 6}, "--max-operations"),
    ],
)
def test_limits_are_judged_on_the_live_size(limit, flag):
    with engine_with(device := ScriptedDevice(CPU), **limit) as engine:
        for rows in (1, 5, 6):
            assert engine.gemm(np.ones((rows, 1)), np.ones((1, 100))).shape == (rows, 100)
        with pytest.raises(GemmserveError, match=flag):
            engine.gemm(np.ones((7, 1)), np.ones((1, 100)))
        assert (len(device.script.compiled), device.operations) == (2, 2 * 100 * 12)


def test_a_size_whose_capacity_needs_too_much_scratch_runs_all_the_same():
    fields = {"weights": np.ones((1, 2, 1, 1))}
    with engine_with(ScriptedDevice(CPU), max_scratch_size=6 * 1024) as engine:
        for rows in (1, 5, 6):  # the transpose of an image takes 1 KiB
            assert np.all(engine.conv(np.ones((rows, 2, 8, 16)), **fields).data == 2)
        with pytest.raises(GemmserveError, match="--max-scratch-size"):
            engine.conv(np.ones((7, 2, 8, 16)), **fields)


def test_a_plan_states_the_costs_of_its_own_size():
    with engine_with(ScriptedDevice(CPU)) as engine:
        _, small, large = (
            job_for(engine, "conv", input=np.ones((rows, 2, 8, 16)), weights=[[[[1]], [[1]]]]).plan
            for rows in (1, 6, 12)
        )
    assert small.program is large.program
    assert (small.rows, small.fill, small.scratch_bytes) == (6, 6 / 16, 6 * 1024)
    assert (large.operations, large.io_bytes) == (2 * small.operations, 2 * small.io_bytes)


class TwoCounts(Operator):
    name: ClassVar[str] = "two_counts"
    tokens: Operand
    texts: Operand

    def lower(self, builder):
        builder.vary(self.tokens, least_capacity=32)
        builder.vary(self.texts)
        results = {}
        for name, value in (("tokens", self.tokens), ("texts", self.texts)):
            output = builder.allocate(value.dtype, value.shape)
            builder.emit(Softmax(input=value.buffer, output=output))
            results[name] = Value(output, value.info)
        return Lowered(results)


def test_an_operator_can_declare_two_counts(backend):
    with engine_with(device := ScriptedDevice(backend)) as engine:
        for tokens, texts in ((7, 2), (1, 1), (32, 4), (20, 3), (33, 3)):
            fields = {"tokens": np.ones((tokens, 2)), "texts": np.ones((texts, 4))}
            results = engine._core.run(TwoCounts, fields)
            assert results["tokens"].data.tolist() == [[0.5] * 2] * tokens
            assert results["texts"].data.tolist() == [[0.25] * 4] * texts
            assert [one.info.shape for one in results.values()] == [(tokens, 2), (texts, 4)]
    capacities = [[one.shape[0] for one in program.inputs] for program in device.script.compiled]
    assert capacities == [[4, 32], [4, 128]]


def test_results_of_every_size_keep_a_models_own_type(engine):
    net = Net(("batch", 2), np.int32)
    net.Cast("x", to=7)
    engine.models.put("wide", net.bytes(dtype=np.int64))
    for rows in (2, 3):
        result = engine.infer("wide", {"x": np.ones((rows, 2), np.int32)})["y"]
        assert (result.info.dtype, result.data.dtype, result.shape) == (
            np.int64,
            np.int64,
            (rows, 2),
        )
