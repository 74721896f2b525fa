"""The settings that every benchmark gives ONNX Runtime and OpenVINO."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def onnx_session(
    model: bytes | Path, threads: int, precise: bool = False, optimize: bool = True
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def compile_openvino(network: Any, threads: int, floats: str = "f32", block: int = 0) -> Any:
    """With int8 weights, each `block` of float activations is quantized as it runs."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "INFERENCE_PRECISION_HINT": floats,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(block),
        "ENABLE_CPU_PINNING": False,
    }
    return openvino.Core().compile_model(network, "CPU", settings)
