"""The peers that run a whole ONNX model, and a small model that shows whether they saturate."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.peers.runtimes import compile_openvino, onnx_session
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import available_isas

Run = Callable[[], Array]  # gives the model's first output
Build = Callable[[bytes, Array, int], Run]  # from a model, its only input and a number of threads

PROBE_STEP = 0.25  # the scale of the probe's result
_OPENVINOS_BLOCK = 32  # its default


def exact_session(model: bytes | Path, optimize: bool = True) -> Any:
    """On one thread. Its precise mode is slower, and needed only where its sums would saturate."""
    return onnx_session(model, 1, available_isas()[0] in ("avx2", "avx512"), optimize)


def onnx_runtime(model: bytes, x: Array, threads: int, precise: bool = False) -> Run:
    session = onnx_session(model, threads, precise)
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


def openvino(model: bytes, x: Array, threads: int) -> Run:
    import openvino

    network = openvino.Core().read_model(model)
    network.reshape(list(x.shape))
    request = compile_openvino(network, threads, block=_OPENVINOS_BLOCK).create_infer_request()
    request.get_input_tensor().data[...] = x
    return lambda: request.infer(share_outputs=True)[0]


def pytorch(model: bytes, x: Array, threads: int, engine: str) -> Run:
    from benchmarks.peers import pytorch_model

    return pytorch_model.build(onnx.load_model_from_string(model), x, threads, engine)


_ENGINES = ("fbgemm", "onednn") if platform.machine() == "x86_64" else ("qnnpack",)
# By name: the distribution that it needs, and how it is built.
PEERS: dict[str, tuple[str, Build]] = {
    "ort": ("onnxruntime", onnx_runtime),
    "ort-precise": ("onnxruntime", partial(onnx_runtime, precise=True)),
    "openvino": ("openvino", openvino),
    **{f"torch-{engine}": ("torch", partial(pytorch, engine=engine)) for engine in _ENGINES},
}


def probe(qdq: bool) -> tuple[bytes, Array]:
    """One convolution of full-range uint8 and int8 values, and its input.

    A network's logits cannot tell saturation from rounding, since a step's difference grows from
    layer to layer. Here, any result that is more than a step off comes from a wrong sum.
    """
    random, channels = np.random.default_rng(0), 64
    constants = {
        "w": random.integers(-127, 128, (channels, channels, 3, 3), np.int8),
        "w_scale": np.full(channels, 1 / 128, np.float32),
        "w_zero": np.zeros(channels, np.int8),
        "x_scale": np.float32(1 / 255),
        "x_zero": np.uint8(0),
        "y_scale": np.float32(PROBE_STEP),
        "y_zero": np.uint8(128),
    }
    of_x, of_w, of_y = ([f"{name}_scale", f"{name}_zero"] for name in "xwy")
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    node: Callable[..., onnx.NodeProto] = helper.make_node
    product = [
        node("DequantizeLinear", ["qx", *of_x], ["real x"]),
        node("DequantizeLinear", ["w", *of_w], ["real w"], axis=0),
        node("Conv", ["real x", "real w"], ["real y"], **window),
        node("QuantizeLinear", ["real y", *of_y], ["qy"]),
    ]
    if not qdq:
        product = [node("QLinearConv", ["qx", *of_x, "w", *of_w, *of_y], ["qy"], **window)]
    x = random.random((1, channels, 14, 14), np.float32)
    graph = helper.make_graph(
        [
            node("QuantizeLinear", ["x", *of_x], ["qx"]),
            *product,
            node("DequantizeLinear", ["qy", *of_y], ["y"]),
        ],
        "probe",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, x.shape)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString(), x
