"""What a model takes as the system counts it, with the kernels' own memory."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gemmserve import Engine, TensorInfo
from tests.engine.importers.networks import Net, images, quantized_model, run

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="it asks glibc to give memory back"
)

HUGE_PAGE = 2 << 20
PR_SET_THP_DISABLE = 41
IMAGE = np.zeros((1, 3, 224, 224), np.float32)


def random_model(channels, layers):
    """Its layers would pass the limit if their outputs did not share memory."""
    net, levels = Net(IMAGE.shape), (np.float32(0.1), np.uint8(128))
    x, depth = net.QuantizeLinear("x", *levels), 3
    for stride in [2] + [1] * layers:
        weights = net.random.integers(-127, 128, (channels, depth, 3, 3), np.int8)
        operands = x, *levels, weights, np.float32(0.001), np.int8(0), *levels
        x, depth = net.QLinearConv(*operands, pads=[1] * 4, strides=[stride] * 2), channels
    net.DequantizeLinear(net.MaxPool(x, kernel_shape=[112, 112]), *levels)
    return net.bytes()


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"Anonymous:\s+(\d+)", rollup)[1]) * 1024


def memory_used(warm_up, path, input_name, huge_pages):
    """Beyond prepared weights and stored bytes; and the most that a step's two tensors take."""
    if not huge_pages:
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    with Engine(devices="cpu", threads=1) as engine:
        run(engine, warm_up, images())  # imports all that is needed
        engine.models.delete("model")
        before = resident_bytes()
        engine.models.put("model", path)
        engine.infer("model", {input_name: IMAGE})
        used = resident_bytes() - before
        prepared = engine.devices()["devices"][0]["pool"]["bytes"]
        inputs = {input_name: TensorInfo(IMAGE.shape)}
        steps = engine.configure("infer", model="model", inputs=inputs)._plan.program.steps
    pair = max(step.input.nbytes + step.output.nbytes for step in steps)
    return used - prepared - path.stat().st_size, pair


@pytest.fixture(params=["random", "resnet18"])
def model(request, tmp_path):
    if request.param == "random":
        (tmp_path / "model.onnx").write_bytes(random_model(channels=128, layers=6))
        return tmp_path / "model.onnx", "x"
    if not (folder := os.environ.get("GEMMSERVE_TEST_MODELS")):
        pytest.skip("GEMMSERVE_TEST_MODELS is not set")
    return Path(folder, "resnet18.onnx"), "image"


@pytest.mark.parametrize("huge_pages", [False, True])
def test_a_model_takes_its_weights_and_two_steps_of_tensors(model, huge_pages):
    """Blocks share huge pages, so a process also holds the unused rest of its last one."""
    warm_up = quantized_model("resnet")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        used, pair = process.submit(memory_used, warm_up, *model, huge_pages).result()
    assert 0 < used <= 2 * pair + huge_pages * HUGE_PAGE
