"""Models of the real ones' shapes with random weights, so that timing needs no download."""

from __future__ import annotations

import itertools
import json
import string
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import save_file
from tokenizers import BertWordPieceTokenizer

# Their width, the width of their feed-forward, and their layers
BERTS = {"MiniLM-L6": (384, 1536, 6), "BERT-base": (768, 3072, 12)}
# Each is one token.
WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:13], repeat=4)]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_VOCABULARY, _POSITIONS = 30_522, 512

PIXELS, LOGITS = "pixels", "logits"
_STAGES = (64, 3), (128, 4), (256, 6), (512, 3)  # ResNet-50's widths and blocks


def write_bert(folder: Path, name: str) -> None:
    """A folder as transformers would save it."""
    (width, inner, layers), rng = BERTS[name], np.random.default_rng(0)
    tables = {"word": _VOCABULARY, "position": _POSITIONS, "token_type": 2}
    matrices = {f"embeddings.{kind}_embeddings": (rows, width) for kind, rows in tables.items()}
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(layers)):
        for part in "self.query", "self.key", "self.value", "output.dense":
            matrices[f"{layer}.attention.{part}"] = width, width
        matrices[f"{layer}.intermediate.dense"] = inner, width
        matrices[f"{layer}.output.dense"] = width, inner
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    weights = {f"{norm}.weight": np.ones(width, np.float32) for norm in norms}
    weights |= {f"{norm}.bias": np.zeros(width, np.float32) for norm in norms}
    for matrix, shape in matrices.items():
        weights[f"{matrix}.weight"] = rng.standard_normal(shape, np.float32) * np.float32(0.02)
        if matrix.startswith("encoder"):
            weights[f"{matrix}.bias"] = np.zeros(shape[0], np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "bert", "architectures": ["BertModel"], "hidden_act": "gelu"}
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 12, "max_position_embeddings": _POSITIONS}
    sizes |= {"vocab_size": _VOCABULARY, "type_vocab_size": 2}
    (folder / "config.json").write_text(json.dumps({**config, **sizes, "layer_norm_eps": 1e-12}))
    vocabulary = {word: index for index, word in enumerate(_SPECIAL + WORDS)}
    BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))


def write_resnet50(file: Path) -> None:
    """ONNX in 8 bits, from uint8 [images, 224, 224, 3] to float32 logits."""
    net = _QuantizedNetwork()
    x = net.conv(net.add("Transpose", PIXELS, perm=[0, 3, 1, 2]), 3, 64, 7, 2)
    x, channels = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in _STAGES:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.conv(net.conv(x, channels, width, 1), width, width, 3, stride)
            y = net.conv(y, width, 4 * width, 1)
            x = x if block else net.conv(x, channels, 4 * width, 1, stride)
            operands = x, *net.levels, y, *net.levels, net.constant(np.float32(1.4)), net.levels[1]
            x, channels = net.add("QLinearAdd", *operands, domain="com.microsoft"), 4 * width
    x = net.add("QLinearGlobalAveragePool", x, *net.levels * 2, domain="com.microsoft")
    x = net.add("Flatten", net.conv(x, channels, 1000, 1))
    net.nodes.append(helper.make_node("DequantizeLinear", [x, *net.levels], [LOGITS]))
    pixels = helper.make_tensor_value_info(PIXELS, onnx.TensorProto.UINT8, ["images", 224, 224, 3])
    logits = helper.make_tensor_value_info(LOGITS, onnx.TensorProto.FLOAT, ["images", 1000])
    graph = helper.make_graph(net.nodes, "resnet50", [pixels], [logits], net.constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), file)


class _QuantizedNetwork:
    """Every activation has the scale 1 and the zero point 0, which also rectifies it."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.levels = self.constant(np.float32(1)), self.constant(np.uint8(0))
        self._rng = np.random.default_rng(0)

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"x{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def conv(self, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weights = self._rng.integers(-127, 128, (filters, channels, size, size), np.int8)
        scales = self._rng.uniform(0.8, 1.2, filters) / (56 * np.sqrt(weights[0].size))
        bias = self._rng.integers(-999, 1000, filters, np.int32)
        parts = weights, scales.astype(np.float32), np.zeros(filters, np.int8)
        inputs = x, *self.levels, *map(self.constant, parts), *self.levels, self.constant(bias)
        return self.add("QLinearConv", *inputs, strides=[stride] * 2, pads=[size // 2] * 4)
