"""Public models, against LiteRT's reference kernels. They skip where the files are absent."""

import numpy as np
import pytest

from tests.conftest import BACKENDS
from tests.engine.importers.tflite.files import reference, shared_model
from tests.kernels.cases.draw import SCALE
from tests.serving import BorrowedDevice, engine_with

SMALL = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "split_concat", "vww_96_int8"]
SMALL += ["mobilenet_v1_0.25_128_quant"]
LARGE = ["tf2_mobilenet_v2_1.0_224_ptq", "movenet_single_pose_lightning_ptq"]
LARGE += ["deeplabv3_mnv2_dm05_pascal_quant"]
STREAMS = ["trained_lstm_int8", "dtln_noise_suppression"]


def sample(rng, spec, smooth):
    """Noise, or ramps, which saturate less of a network."""
    shape, limits = [abs(length) for length in spec.shape], np.iinfo(spec.dtype)
    if not smooth:
        return rng.integers(limits.min, limits.max + 1, shape, spec.dtype)
    waves = sum(
        np.sin(axis * rng.uniform(0, 0.3) + rng.uniform(0, 7)) for axis in np.indices(shape)
    )
    return (waves * (127 / len(shape)) + limits.min + 128).astype(spec.dtype)


def check(engine, name, runs, every_tensor=True):
    """LiteRT keeps any state between the runs, and we pass it along."""
    interpreter, rng = reference(shared_model(name).read_bytes()), np.random.default_rng(0)
    engine.models.put("public", shared_model(name))
    info = engine.models.describe("public")
    inputs = dict(zip(info.inputs, interpreter.get_input_details(), strict=False))
    wanted = dict(zip(info.outputs, interpreter.get_output_details(), strict=False))
    tensors = {one["index"]: one for one in interpreter.get_tensor_details()}
    nodes = interpreter._get_ops_details()
    written = {tensors[i]["name"]: tensors[i] for node in nodes for i in node["outputs"]}
    variables = [
        tensors[i] for node in nodes if "LSTM" in node["op_name"] for i in node["inputs"][18:20]
    ]
    wanted |= dict(zip(list(info.outputs)[len(wanted) :], variables, strict=True))
    states = {}
    for run in range(runs):
        feed = {key: sample(rng, info.inputs[key], smooth=run % 2) for key in inputs}
        for key, details in inputs.items():
            interpreter.set_tensor(details["index"], feed[key])
        interpreter.invoke()
        for asked in [wanted, written][: 1 + every_tensor]:
            results = engine.infer("public", feed | states, outputs=list(asked))
            for key, details in asked.items():
                got, expected = results[key], interpreter.get_tensor(details["index"])
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape), key
                assert got.data.tobytes() == expected.tobytes(), key
                assert (got.scale or 0, got.zero_point) == details["quantization"], key
            if asked is wanted:
                after = {key[:-3] + "in": results[key] for key in results if key.endswith("_out")}
        states = after


@pytest.mark.parametrize("name", SMALL + STREAMS + LARGE)
def test_every_tensor_has_litert_s_bytes(engine, name):
    runs = round(SCALE * (1 if name in LARGE else 2))
    check(engine, name, runs, every_tensor=name not in LARGE or SCALE > 1)


@pytest.mark.parametrize("device", [name for name in BACKENDS if "opencl" in name][:1])
@pytest.mark.parametrize("name", SMALL + STREAMS + LARGE if SCALE > 1 else STREAMS[:1])
def test_they_have_them_on_opencl(device, name):
    """The other models wait for GEMMSERVE_TEST_SCALE, since their kernels must be built."""
    with engine_with(BorrowedDevice(BACKENDS[device]())) as engine:
        check(engine, name, runs=3)


def test_floats_agree_in_a_batch(engine):
    path = shared_model("pretrainedResnet")
    images = np.random.default_rng(0).uniform(0, 255, (3, 32, 32, 3)).astype(np.float32)
    interpreter = reference(path.read_bytes(), {0: images.shape})
    interpreter.set_tensor(0, images)
    interpreter.invoke()
    engine.models.put("public", path)
    assert engine.models.describe("public").batched
    got = engine.infer("public", {"input_1": images})["Identity"].data
    expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert np.allclose(got, expected, rtol=0, atol=1e-5)
