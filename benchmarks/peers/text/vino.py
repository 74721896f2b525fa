"""OpenVINO. Given int8 weights, it quantizes the activations as it runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import openvino
from openvino import opset13 as ops

from benchmarks.harness.kept import kept
from benchmarks.peers.runtimes import compile_openvino
from benchmarks.peers.text import Embed, graphs
from benchmarks.peers.text.encoder import Encoder


def build(
    folder: Path, converted: Path, threads: int, floats: str = "f32", block: int = 0
) -> Embed:
    encoder, core = Encoder(folder), openvino.Core()
    path = kept(converted / "plain.onnx", lambda to: onnx.save(graphs.Plain(encoder).model(), to))
    network = core.read_model(path)
    if block:
        compress_weights(network)
    request = compile_openvino(network, threads, floats, block).create_infer_request()
    return encoder.padded(lambda *inputs: request.infer(inputs, True, share_outputs=True)[0])


def compress_weights(network: Any) -> None:
    """As NNCF does by default: uint8, with a scale and a zero point for each output channel."""
    for node in network.get_ops():
        weights = node.input_value(1).get_node() if node.get_type_name() == "MatMul" else None
        if weights is None or weights.get_type_name() != "Constant":
            continue
        rows = np.ascontiguousarray(weights.data.T)
        least = rows.min(axis=1, keepdims=True, initial=0)
        scale = (rows.max(axis=1, keepdims=True, initial=0) - least) / 255
        zero = np.rint(-least / scale)
        levels, zero = (
            ops.convert(ops.constant(one.astype(np.uint8)), np.float32)
            for one in (np.clip(np.rint(rows / scale) + zero, 0, 255), zero)
        )
        restored = ops.multiply(ops.subtract(levels, zero), ops.constant(scale))
        node.output(0).replace(ops.matmul(node.input_value(0), restored, False, True).output(0))
