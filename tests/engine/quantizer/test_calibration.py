"""What the quantizer makes of a model: its integer steps, its error, its names and its digest."""

import hashlib
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import GemmserveError
from gemmserve.engine.fidelity.difference import Difference
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.saved import GRAPH
from gemmserve.engine.quantizer import calibration
from gemmserve.engine.quantizer.ranges import Range
from gemmserve.kernels.cpu import CpuBackend, available_isas
from tests.engine.importers.networks import NETWORKS, Net, float_model, images, quantized_model

SHOWN, UNSEEN = images(20, seed=2), images(4, seed=3)


def errors(engine, floats, x=UNSEEN, shown=SHOWN, **options):
    """Of every tensor that both have in full, once "int8" is the calibrated model."""
    engine.models.put("float32", floats)
    engine.models.put("int8", floats, calibrate=shown, **options)
    nodes = onnx.load_from_string(floats).graph.node
    absorbed = {node.input[0] for node in nodes if node.op_type == "BatchNormalization"}
    absorbed |= {node.output[0] for node in nodes if node.op_type == "MatMul"}
    rectified = {node.input[0] for node in nodes if node.op_type == "Relu"}
    for add in (node for node in nodes if node.op_type == "Add" and node.output[0] in rectified):
        absorbed |= {*add.input, *add.output} - {
            node.output[0] for node in nodes if node.op_type == "Relu"
        }
    names = [node.output[0] for node in nodes if node.output[0] not in absorbed - {"y"}]
    ours, exact = (engine.infer(name, {"x": x}, outputs=names) for name in ("int8", "float32"))
    return {name: Difference().add(ours[name].data, exact[name].data).error for name in names}


@cache
def calibrated(engine, name):
    engine.models.put("int8", float_model(name), calibrate=SHOWN[:5], min_fidelity=0)
    return engine.models.get("int8")


def steps(engine, name="int8"):
    return Counter(step.step for step in engine.models.describe(name).steps)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_tensor_keeps_its_name_and_nearly_its_values(engine, name):
    found = errors(engine, float_model(name))
    assert 0 < found["y"] < 0.03 and max(found.values()) < 0.08
    info = engine.models.describe("int8")
    assert info.batched and info.calibration.fidelity > 0.999
    products = [step for step in info.steps if step.step in ("Conv", "Gemm")]
    assert len(products) == info.calibration.int8_layers
    assert not [step for step in products if "f32" in step.kernel]


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "squeezenet"])
def test_it_takes_the_steps_of_onnx_runtimes_file_but_leaves_the_results_whole(engine, name):
    engine.models.put("int8", calibrated(engine, name))
    engine.models.put("theirs", quantized_model(name, "QDQ"))
    ours = steps(engine) - Counter(["Elementwise"])  # which undoes the balancing after a last pool
    assert ours + Counter(["Dequantize"]) == steps(engine, "theirs")


def test_gates_and_upsampling_stay_in_8_bits(engine):
    net = Net(("n", 3, 8, 8))
    x = net.conv("x", 3, 8, (3, 3), 2)
    x = net.conv(net.Mul(x, net.Sigmoid(x)), 8, 8)
    x = net.Mul(net.HardSigmoid(x), x)
    wide = net.Relu(net.ConvTranspose(x, net.normal(8, 6, 2, 2), net.normal(6), strides=[2, 2]))
    wide = net.Relu(net.ConvTranspose(wide, net.normal(6, 4, 3, 3) / 8, pads=[1] * 4))
    net.conv(net.Concat(wide, net.Resize(x, "", np.float32([1, 1, 2, 2])), axis=1), 12, 4)
    rows = net.normal(60, 3, 8, 8)
    assert errors(engine, net.bytes(), rows[:4], rows)["y"] < 0.06
    assert steps(engine).keys() <= {"Quantize", "Copy", "Conv", "Concat", "Gather", "Elementwise"}
    assert (steps(engine)["Quantize"], steps(engine)["Conv"]) == (1, 5)


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSigmoid"])
def test_no_levels_are_spent_on_what_an_activation_flattens(engine, gate):
    net = Net(("n", 2))
    x = net.Gemm("x", np.float32([[1, 0], [0, 200]]), np.float32([0, -300]))
    net.MatMul(net.Mul(x, getattr(net, gate)(x)), np.eye(2, dtype=np.float32))
    rows = net.random.uniform(-1, 1, (60, 2)).astype(np.float32)
    assert errors(engine, net.bytes(), rows, rows)["y"] < 0.05  # it would be 1


def test_the_model_gives_the_same_bytes_everywhere(engine, each_engine):
    for one in engine, each_engine:
        one.models.put("int8", calibrated(engine, "resnet"))
    ours, theirs = (one.infer("int8", {"x": UNSEEN})["y"].data for one in (engine, each_engine))
    assert_array_equal(ours, theirs)


def test_the_digest_depends_on_nothing_but_the_inputs(engine, monkeypatch):
    """A hash of its numbers is stated, so that any other machine which runs this checks them."""
    random = np.random.RandomState(0)
    net = Net(("n", 3, 9, 9))
    net.normal = lambda *shape, deviation=1: (random.randint(-99, 99, shape) / 256).astype("f")
    x = net.Relu(net.conv("x", 3, 8, (3, 3)))
    x = net.Relu(net.Add(net.conv(net.Sigmoid(net.conv(x, 8, 8)), 8, 8, (3, 3), groups=8), x))
    net.linear(net.Flatten(net.GlobalAveragePool(x)), 8)
    inputs, digests = net.normal(20, 3, 9, 9), set()
    for threads, isa in enumerate(available_isas(), 1):
        monkeypatch.setattr(calibration, "CpuBackend", partial(CpuBackend, threads, isa))
        shuffled = inputs[random.permutation([*range(20), 3, 3])].astype(">f8")
        digests.add(engine.models.put("int8", net.bytes(), calibrate=shuffled))
    assert len(digests) == 1
    members = bundles.unpack(engine.models.get("int8"))
    numbers = sorted(array.tobytes() for key, array in members.items() if key != GRAPH)
    assert hashlib.sha256(b"".join(numbers)).hexdigest()[:16] == "fa65d2a07f2eb641"


def with_a_loud_channel(activation):
    """Its first layer makes one channel 300 times too large, and the next layers undo that."""
    net, loud = Net(), np.array([300, *[1] * 7], np.float32)
    x = activation(net, net.Conv("x", net.normal(8, 3, 1, 1) * loud[:, None, None, None]))
    x = net.MaxPool(x, kernel_shape=[2, 2])
    net.Conv(x, net.normal(8, 1, 3, 3) / loud[:, None, None, None], group=8)
    return net.bytes()


def test_a_loud_channel_does_not_drown_the_others(engine):
    found = errors(engine, with_a_loud_channel(lambda net, x: net.Relu(x)))
    assert max(found.values()) < 0.04
    assert steps(engine).keys() <= {"Quantize", "Copy", "Conv", "MaxPool"}
    names = ["maxpool2", "maxpool2_balanced_quantized"]
    reals, levels = engine.infer("int8", {"x": UNSEEN}, outputs=names).values()
    assert_allclose(reals.data[:, 1].max(), levels.dequantize()[:, 1].max(), rtol=0.5)
    assert reals.data.max() > 50 * levels.dequantize().max()


def test_channels_are_balanced_up_to_a_pool_that_no_layer_reads(engine):
    net, loud = Net(), np.array([300, *[1] * 7], np.float32)
    x = net.Relu(net.Conv("x", net.normal(8, 3, 1, 1) * loud[:, None, None, None]))
    mixed = net.Conv(x, net.normal(8, 8, 1, 1) * loud[:, None, None, None] / loud[:, None, None])
    net.Div(net.Flatten(net.GlobalAveragePool(net.Add(mixed, x))), loud)
    assert errors(engine, net.bytes())["y"] < 0.03


def test_an_unfaithful_model_is_refused_until_its_worst_layer_stays_float(api):
    floats = with_a_loud_channel(lambda net, x: net.Clip(x, np.float32(-1), np.float32(5000)))
    before = api.models.put("loud", floats)
    with pytest.raises(GemmserveError, match=r"(?s)keep-float.*Worst layers: y \(") as caught:
        api.models.put("loud", floats, calibrate=SHOWN)
    assert (caught.value.code, caught.value.field) == ("invalid", "min_fidelity")
    assert api.models.describe("loud").digest == before
    api.models.put("loud", floats, calibrate=SHOWN, min_fidelity=0)
    assert api.models.describe("loud").calibration.fidelity < 0.9
    api.models.put("loud", floats, calibrate=SHOWN, keep_float="y")
    report = api.models.describe("loud").calibration
    assert report.fidelity > 0.999 and (report.kept_float, report.int8_layers) == (("y",), 1)


def test_the_worst_layer_is_the_one_that_harms_the_output(engine):
    """All round alike, but the output reads only the small difference of two of the third's."""
    net, x = Net(("n", 4)), "x"
    for index in range(8):
        twins = np.eye(4, dtype=np.float32)
        twins[0, 1], twins[1, 1] = (1, 0.02) if index == 2 else (-50, 50) if index == 3 else (0, 1)
        x = net.Transpose(net.Transpose(net.MatMul(x, twins), perm=[1, 0]), perm=[1, 0])
    rows = net.random.uniform(-1, 1, (40, 4)).astype(np.float32)
    engine.models.put("int8", net.bytes(), calibrate=rows, min_fidelity=0)
    first, second, third, *_ = engine.models.describe("int8").calibration.worst_layers
    assert {first[0], second[0]} == {"matmul6", "matmul9"} and second[1] > 5 * third[1]


def test_a_float16_model_keeps_the_types_of_its_edges(engine):
    net = Net(("n", 8), np.float16)
    net.MatMul("x", net.normal(8, 4).astype(np.float16))
    rows = net.normal(50, 8).astype(np.float16)
    assert 0 < errors(engine, net.bytes(dtype=np.float16), rows, rows)["y"] < 0.1
    assert engine.infer("int8", {"x": rows})["y"].dtype == np.float16


def test_the_report_is_of_inputs_that_had_no_say(engine):
    """One input in five is far larger. If it was seen it is exact, and otherwise it is clipped."""
    net = Net(("n", 16))
    net.MatMul("x", np.eye(16, dtype=np.float32))
    outcomes = set()
    for seed in range(12):
        rows = np.random.RandomState(seed).uniform(-1, 1, (5, 16)).astype(np.float32)
        rows[0] *= 9
        engine.models.put("int8", net.bytes(), calibrate=rows, min_fidelity=0)
        clipped = np.abs(engine.infer("int8", {"x": rows})["y"].data).max() < 2
        report = engine.models.describe("int8").calibration
        assert (report.calibrated_on, report.held_out, report.fidelity < 0.5) == (4, 1, clipped)
        outcomes.add(clipped)
    assert outcomes == {False, True}


def test_the_bias_makes_up_for_weights_that_round_away(engine):
    net, weights = Net(("n", 200)), np.full((200, 2), 0.003, np.float32)
    weights[0] = 1, -1
    net.MatMul("x", weights)
    rows = net.random.uniform(0, 1, (60, 200)).astype(np.float32)
    assert errors(engine, net.bytes(), rows, rows)["y"] < 0.05  # it would be 0.5


def test_the_errors_of_a_window_cancel_on_smooth_images(engine):
    net, weights = Net(("n", 1, 7, 7)), np.full((1, 1, 7, 7), 0.4, np.float32)
    weights[..., 0, :2] = 127, -127
    net.Conv("x", weights)
    flat = np.linspace(-1, 1, 40, dtype=np.float32)[:, None, None, None] * np.ones((1, 7, 7), "f")
    assert errors(engine, net.bytes(), flat, flat)["y"] < 0.05  # it would be 1


def test_dead_channels_and_dead_layers_keep_their_bias(engine):
    net = Net()
    weights = net.normal(4, 3, 1, 1) * np.array([1, 0, 1e-30, 1e-42], "f")[:, None, None, None]
    x = net.Relu(net.Conv("x", weights, np.array([0, 1, 2, 0], "f")))
    dead = net.Relu(net.Conv(x, np.zeros((4, 4, 1, 1), "f"), np.full(4, -1, "f")))
    net.Concat(net.conv(x, 4, 4), net.conv(dead, 4, 4), axis=1)
    assert errors(engine, net.bytes())["y"] < 0.03


def test_what_it_does_not_know_stays_float(engine):
    net = Net(("n", 5, 12))
    x = net.Add(net.MatMul("x", net.normal(12, 12, deviation=0.2)), net.normal(12))
    weights = net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])))
    x = net.Add(net.MatMul(weights, x), "x")
    first = net.Slice(x, [0], [2], [1])
    net.MatMul(net.Erf(first), net.normal(12, 3))
    rows = net.normal(40, 5, 12)
    assert 0 < errors(engine, net.bytes(), rows[:4], rows)["y"] < 0.05
    info = engine.models.describe("int8")
    in_floats = ["f32" in step.kernel for step in info.steps if step.step == "Gemm"]
    assert in_floats == [False, True, True, False] and "Dequantize" not in steps(engine)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("peaks", "reach"), [((1, 1, 4), 6), ((6, 6, 6), 6)])
def test_a_range_has_room_as_far_as_its_inputs_differ(sign, peaks, reach):
    seen = Range()
    for peak in peaks:
        seen.add(sign * np.float32([0.5, peak]))
    assert seen.levels() == (np.float32(reach / 255), 0 if sign > 0 else 255)


def test_a_feature_that_calibration_saw_faintly_is_not_clipped(engine):
    """Each input excites one of 16 channels, and most of them only ever a fifth as much."""
    net, eye = Net(("n", 16)), np.eye(16, dtype=np.float32)
    net.MatMul(net.Relu(net.MatMul("x", eye)), eye)
    shown = np.vstack([eye * np.float32([*[0.2] * 13, 1, 1, 1]) * size for size in (1, 0.9)])
    assert errors(engine, net.bytes(), eye / 2, shown, min_fidelity=0)["y"] < 0.03


def test_no_levels_are_spent_on_a_term_that_relu_drops(engine):
    net = Net(("n", 2))
    term = net.Gemm("x", np.float32([[1, 0], [0, 200]]), np.float32([0, -300]))
    net.MatMul(net.Relu(net.Add(term, "x")), np.eye(2, dtype=np.float32))
    rows = net.random.uniform(-1, 1, (60, 2)).astype(np.float32)
    assert errors(engine, net.bytes(), rows, rows)["y"] < 0.05


@pytest.mark.parametrize(
    ("faintness", "precision", "kept"),
    [(200, "auto", ("matmul0", "matmul1", "y")), (200, "int8", ()), (1, "auto", ())],
)
def test_the_ends_stay_float_if_they_need_to(engine, faintness, precision, kept):
    """The first layer amplifies a faint column of the input."""
    net, gains = Net(("n", 2)), np.float32([1, faintness])
    x = net.MatMul(net.MatMul("x", np.diag(gains)), net.normal(2, 20))
    net.MatMul(net.MatMul(net.MatMul(x, net.normal(20, 20)), net.normal(20, 2)), net.normal(2, 2))
    rows = net.random.uniform(-1, 1, (40, 2)).astype(np.float32) / gains
    error = errors(engine, net.bytes(), rows, rows, precision=precision, min_fidelity=0)["y"]
    assert engine.models.describe("int8").calibration.kept_float == kept
    assert (error > 0.1) == (precision == "int8")


@pytest.mark.parametrize(
    ("options", "field", "cure"),
    [
        ({"calibrate": SHOWN, "keep_float": ["conv00"]}, "keep_float", "did you mean conv0"),
        ({"calibrate": SHOWN, "min_fidelity": 95}, "min_fidelity", "0 to 1"),
        ({"calibrate": SHOWN, "min_fidelity": float("nan")}, "min_fidelity", "0 to 1"),
        ({"calibrate": SHOWN, "precision": "float32"}, "precision", "leave out"),
        ({"keep_float": "y"}, "keep_float", "add calibrate"),
        ({"calibrate": SHOWN[[0, 1, 2, 3, 0, 1]]}, "calibrate", "5 different inputs, but has 4"),
        ({"calibrate": "nowhere"}, "calibrate", "does not exist"),
        ({"calibrate": np.where(SHOWN.max() == SHOWN, np.nan, SHOWN)}, "calibrate", "not finite"),
    ],
)
def test_bad_options_name_their_cure(engine, options, field, cure):
    with pytest.raises(GemmserveError, match=cure) as caught:
        engine.models.put("refused", float_model("resnet"), **options)
    assert caught.value.field == field and "refused" not in engine.models.list()


def test_a_quantized_model_is_not_quantized_again(engine):
    with pytest.raises(GemmserveError, match="quantized already"):
        engine.models.put("refused", quantized_model("resnet", "QDQ"), calibrate=SHOWN)
