"""An encoder as an ONNX model, from `ids` and a `mask` to the states of the tokens.

The fused form has the operators that ONNX Runtime's transformer optimizer makes. It is written here
since that optimizer does not recognize MPNet's attention, and so would leave it slower.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers.text.encoder import Encoder
from gemmserve.kernels.buffers import Array

_PROJECTIONS = ("query", "key", "value")


class Plain:
    """Standard operators, in the patterns that PyTorch exports."""

    def __init__(self, encoder: Encoder) -> None:
        self.weights, self.config, self.limit = encoder.weights, encoder.config, encoder.limit
        self.heads, self.width = self.config["num_attention_heads"], self.config["hidden_size"]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def model(self) -> onnx.ModelProto:
        length = self.node("Shape", "ids", start=1)
        x, mask, bias = self.embeddings(length), self.mask(), self.relative_bias(length)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            mixed = self.attention(x, f"{layer}.attention.self", mask, bias)
            x = self.output(mixed, x, f"{layer}.attention.output")
            x = self.output(self.expand(x, f"{layer}.intermediate.dense"), x, f"{layer}.output")
        axes, info = ["texts", "length"], helper.make_tensor_value_info
        inputs = [info(name, TensorProto.INT32, axes) for name in ("ids", "mask")]
        output = info(x, TensorProto.FLOAT, [*axes, self.width])
        graph = helper.make_graph(self.nodes, "encoder", inputs, [output], self.constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a value's name, or a constant."""
        inputs = [one if isinstance(one, str) else self.constant(one) for one in operands]
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def pair(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"]

    def linear(self, x: str, name: str) -> str:
        matrix, bias = self.pair(name)
        return self.node("Add", self.node("MatMul", x, matrix), bias)

    def norm(self, x: str, name: str) -> str:
        epsilon = self.config["layer_norm_eps"]
        return self.node("LayerNormalization", x, *self.pair(f"{name}.LayerNorm"), epsilon=epsilon)

    def embeddings(self, length: str) -> str:
        positions = self.weights["embeddings.position_embeddings.weight"]
        if self.config["model_type"] == "mpnet":
            positions = positions[2:]
        else:
            positions = positions + self.weights["embeddings.token_type_embeddings.weight"][0]
        words = self.node("Gather", self.weights["embeddings.word_embeddings.weight"], "ids")
        sums = self.node("Add", words, self.node("Slice", positions, [0], length, [0]))
        return self.norm(sums, "embeddings")

    def relative_bias(self, length: str) -> str:
        """MPNet's, as [1, heads, length, length]. The name of nothing is empty."""
        if (table := self.weights.get("encoder.relative_attention_bias.weight")) is None:
            return ""
        offsets = np.arange(self.limit) - np.arange(self.limit)[:, None]
        far = 8 + np.log2(np.maximum(abs(offsets), 8) ** 2 / 64).astype(int)
        buckets = np.minimum(np.minimum(abs(offsets), far), 15) + 16 * (offsets > 0)
        ends = self.node("Concat", length, length, axis=0)
        return self.node("Slice", table.T[None, :, buckets], [0, 0], ends, [2, 3])

    def mask(self) -> str:
        shaped = self.node("Unsqueeze", self.node("Unsqueeze", "mask", [1]), [2])
        hidden = self.node("Sub", np.float32(1), self.node("Cast", shaped, to=TensorProto.FLOAT))
        return self.node("Mul", hidden, np.float32(-10000))

    def attention(self, x: str, name: str, mask: str, bias: str) -> str:
        def heads(projection: str, *order: int) -> str:
            shape = [0, 0, self.heads, self.width // self.heads]
            split = self.node("Reshape", self.linear(x, f"{name}.{projection}"), shape)
            return self.node("Transpose", split, perm=order)

        scores = self.node("MatMul", heads("query", 0, 2, 1, 3), heads("key", 0, 2, 3, 1))
        scores = self.node("Mul", scores, np.float32((self.width // self.heads) ** -0.5))
        for term in filter(None, (bias, mask)):
            scores = self.node("Add", scores, term)
        mixed = self.node("MatMul", self.node("Softmax", scores), heads("value", 0, 2, 1, 3))
        joined = self.node("Transpose", mixed, perm=(0, 2, 1, 3))
        return self.node("Reshape", joined, [0, 0, self.width])

    def expand(self, x: str, name: str) -> str:
        return self.node("Gelu", self.linear(x, name))

    def output(self, x: str, residual: str, name: str) -> str:
        return self.norm(self.node("Add", self.linear(x, f"{name}.dense"), residual), name)


class Fused(Plain):
    def fused(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.node(operator, *operands, domain="com.microsoft", **attributes)

    def mask(self) -> str:
        return self.node("ReduceSum", "mask", [1], keepdims=0)

    def attention(self, x: str, name: str, mask: str, bias: str) -> str:
        pairs = (self.pair(f"{name}.{projection}") for projection in _PROJECTIONS)
        joined = map(np.hstack, zip(*pairs, strict=True))
        return self.fused("Attention", x, *joined, mask, "", bias, num_heads=self.heads)

    def expand(self, x: str, name: str) -> str:
        matrix, bias = self.pair(name)
        return self.fused("BiasGelu", self.node("MatMul", x, matrix), bias)

    def output(self, x: str, residual: str, name: str) -> str:
        matrix, bias = self.pair(f"{name}.dense")
        operands = self.node("MatMul", x, matrix), residual, *self.pair(f"{name}.LayerNorm"), bias
        epsilon = self.config["layer_norm_eps"]
        return self.fused("SkipLayerNormalization", *operands, epsilon=epsilon)


class FusedButForProjections(Fused):
    """The optimizer's other form, in which a quantizer finds every product."""

    def attention(self, x: str, name: str, mask: str, bias: str) -> str:
        matrices, biases = zip(*(self.pair(f"{name}.{one}") for one in _PROJECTIONS), strict=True)
        operands = *(self.node("MatMul", x, one) for one in matrices), np.hstack(biases), mask, bias
        return self.fused("MultiHeadAttention", *operands, num_heads=self.heads)
