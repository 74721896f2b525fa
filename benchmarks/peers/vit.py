"""ViT in ONNX Runtime, OpenVINO and PyTorch, each in every form that might be fastest."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.harness.kept import kept
from benchmarks.peers.runtimes import compile_openvino, onnx_session
from benchmarks.peers.text import graphs
from gemmserve.kernels.buffers import Array

# From normalized images [N, 3, H, W] to their embeddings and their logits.
Classify = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Setting:
    folder: Path  # as transformers saves it
    converted: Path  # where a peer may keep the model in its own format
    threads: int
    samples: Array  # inputs, for a peer that calibrates


def _graph(folder: Path, kind: type[graphs.Plain]) -> onnx.ModelProto:
    """Of the parts of the text models' graphs, which `kind` may fuse."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_bytes())
    weights = {
        k.removeprefix("vit."): v for k, v in load_file(folder / "model.safetensors").items()
    }
    encoder: Any = SimpleNamespace(weights=weights, config=config, limit=0)
    net, epsilon = kind(encoder), config["layer_norm_eps"]

    def add_and_norm(x: str, branch: str, dense: str, norm: str) -> tuple[str, str]:
        """Their sum, and that normalized."""
        if not isinstance(net, graphs.Fused):
            x = net.node("Add", net.linear(branch, dense), x)
            return x, net.node("LayerNormalization", x, *net.pair(norm), epsilon=epsilon)
        matrix, bias = net.pair(dense)
        operands = net.node("MatMul", branch, matrix), x, *net.pair(norm), bias
        normalized = net.fused("SkipLayerNormalization", *operands, epsilon=epsilon)
        net.nodes[-1].output.extend(["", "", f"{normalized}.sum"])
        return f"{normalized}.sum", normalized

    projection = (
        weights[f"embeddings.patch_embeddings.projection.{n}"] for n in ("weight", "bias")
    )
    x = net.node("Conv", "images", *projection, strides=[config["patch_size"]] * 2)
    x = net.node("Transpose", net.node("Reshape", x, [0, 0, -1]), perm=(0, 2, 1))
    positions = weights["embeddings.position_embeddings"].copy()
    positions[:, :1] += weights["embeddings.cls_token"]
    x = net.node("Add", net.node("Pad", x, [0, 1, 0, 0, 0, 0]), positions)
    layers = [f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])]
    norms = [*(f"{layer}.layernorm_before" for layer in layers), "layernorm"]
    y = net.node("LayerNormalization", x, *net.pair(norms[0]), epsilon=epsilon)
    for layer, norm in zip(layers, norms[1:], strict=True):
        y = net.attention(y, f"{layer}.attention.attention", "", "")
        x, y = add_and_norm(x, y, f"{layer}.attention.output.dense", f"{layer}.layernorm_after")
        y = net.expand(y, f"{layer}.intermediate.dense")
        x, y = add_and_norm(x, y, f"{layer}.output.dense", norm)
    embedding = net.node("Gather", y, 0, axis=1)
    names = embedding, net.node("Gemm", embedding, *net.pair("classifier"))
    info, side = helper.make_tensor_value_info, config["image_size"]
    inputs = [info("images", TensorProto.FLOAT, ["n", 3, side, side])]
    outputs = [info(name, TensorProto.FLOAT, ["n", None]) for name in names]
    graph = helper.make_graph(net.nodes, "vit", inputs, outputs, net.constants)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def _ort(setting: Setting, form: str) -> Classify:
    path = kept(setting.converted / f"ort-{form}.onnx", partial(_write_ort, setting.folder, form))
    session = onnx_session(path, setting.threads)
    return lambda images: tuple(session.run(None, {"images": images}))


def _write_ort(folder: Path, form: str, path: Path) -> None:
    block = int(form.rpartition("-")[2]) if form[-1].isdigit() and "-" in form else 0
    model = _graph(folder, graphs.FusedButForProjections if block else graphs.Fused)
    if form == "float32":
        onnx.save(model, path)
    elif block:
        from benchmarks.peers.text.ort import write_in_blocks

        write_in_blocks(model, block, path)
    else:
        from onnxruntime.quantization import quantize_dynamic

        # The products that read a GELU meet the largest outliers.
        gelus = {node.output[0] for node in model.graph.node if node.op_type == "BiasGelu"}
        wide = [n.name for n in model.graph.node if form == "mixed" and n.input[0] in gelus]
        kinds, options = ["MatMul", "Attention"], {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(model, path, kinds, True, nodes_to_exclude=wide, extra_options=options)


def _openvino(
    setting: Setting, floats: str = "f32", block: int = 0, static: bool = False
) -> Classify:
    import openvino

    from benchmarks.peers.text.vino import compress_weights

    core, converted = openvino.Core(), setting.converted
    path = kept(
        converted / "plain.onnx", lambda to: onnx.save(_graph(setting.folder, graphs.Plain), to)
    )
    if static and not (converted / "static.xml").exists():
        import nncf

        samples = nncf.Dataset([one[None] for one in setting.samples])
        options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(setting.samples)}
        quantized = nncf.quantize(core.read_model(path), samples, **options)
        openvino.save_model(quantized, converted / "static.xml", compress_to_fp16=False)
    network = core.read_model(converted / "static.xml" if static else path)
    if block:
        compress_weights(network)
    request = compile_openvino(network, setting.threads, floats, block).create_infer_request()
    return lambda images: request.infer([images], True).to_tuple()


def _torch(setting: Setting, dtype: str) -> Classify:
    import torch
    import transformers

    torch.set_num_threads(setting.threads)
    floats = "float32" if dtype == "int8" else dtype
    model = transformers.ViTForImageClassification.from_pretrained(
        setting.folder, dtype=floats, use_kernels=False
    )
    if dtype == "int8":
        which = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        torch.ao.quantization.quantize_dynamic(model.vit, which, inplace=True)

    def classify(images: Array) -> tuple[Array, Array]:
        with torch.inference_mode():
            first = model.vit(torch.from_numpy(images).to(model.dtype)).last_hidden_state[:, 0]
            return np.asarray(first.float()), np.asarray(model.classifier(first).float())

    return classify


# With the library that each needs. A last number is that of the activations that share a scale.
PEERS: dict[str, tuple[str, Callable[[Setting], Classify]]] = {
    **{
        f"ort-{form}": ("onnxruntime", partial(_ort, form=form))
        for form in ("float32", "int8", "mixed", "int8-128")
    },
    "openvino-float32": ("openvino", _openvino),
    "openvino-bfloat16": ("openvino", partial(_openvino, floats="bf16")),
    "openvino-int8-128": ("openvino", partial(_openvino, block=128)),
    "openvino-int8-256": ("openvino", partial(_openvino, block=256)),
    "openvino-int8-calibrated": ("nncf", partial(_openvino, static=True)),
    **{
        f"torch-{dtype}": ("transformers", partial(_torch, dtype=dtype))
        for dtype in ("float32", "bfloat16", "int8")
    },
}


def build(peer: str, setting: Setting) -> Classify:
    logging.disable(logging.WARNING)  # the quantizers report every node
    with warnings.catch_warnings(action="ignore"):
        return PEERS[peer][1](setting)
