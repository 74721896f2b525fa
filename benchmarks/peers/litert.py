"""LiteRT with its default delegate, XNNPACK. Its 8-bit tensors are all signed."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.harness.contender import Contender, UnsupportedError
from benchmarks.harness.problems import INPUT_SCALE, Problem
from benchmarks.harness.shapes import Gemm
from gemmserve.kernels.buffers import Array


def build(problem: Problem, threads: int) -> Contender:
    if problem.quantized and problem.offsets.weights:
        raise UnsupportedError
    x = _input(problem)
    interpreter = Interpreter(model_content=_model(problem, x), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)

    def output() -> Array:
        interpreter.invoke()
        y: Array = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        return y.view(np.uint8) ^ 128 if problem.quantized else y

    delegated = any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
    return Contender(interpreter.invoke, output, "xnnpack" if delegated else "builtin")


def _input(problem: Problem) -> Array:
    """Padded beforehand, because LiteRT's own padding is lopsided at stride 2."""
    x = problem.input
    if not isinstance(problem.shape, Gemm):
        margin = (problem.shape.pad, problem.shape.pad)
        zero = problem.offsets.input if problem.quantized else 0
        x = np.pad(x, ((0, 0), margin, margin, (0, 0)), constant_values=zero)
    return (x ^ 128).view(np.int8) if problem.quantized else x


def table(kind: str, **fields: object) -> Any:
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


def _operator(problem: Problem) -> tuple[int, str, dict[str, int], Array, int]:
    """Its code, its options' kind and fields, its weights, and their channel axis."""
    shape, w, codes = problem.shape, problem.weights, schema.BuiltinOperator
    if isinstance(shape, Gemm):
        return codes.FULLY_CONNECTED, "FullyConnectedOptions", {}, w.T, 0
    fields = {"padding": schema.Padding.VALID, "strideW": shape.stride, "strideH": shape.stride}
    if shape.depthwise:
        fields["depthMultiplier"] = 1
        return codes.DEPTHWISE_CONV_2D, "DepthwiseConv2DOptions", fields, w.transpose(1, 2, 3, 0), 3
    return codes.CONV_2D, "Conv2DOptions", fields, w.transpose(0, 2, 3, 1), 0


def _model(problem: Problem, x: Array) -> bytes:
    buffers = [table("Buffer")]
    tensors: list[Any] = []

    def add(like: Array, scale: Array | float, zero: int = 0, axis: int = 0) -> Any:
        kind = getattr(schema.TensorType, like.dtype.name.upper())
        tensor = table("Tensor", shape=list(like.shape), name=f"t{len(tensors)}", type=kind)
        if problem.quantized:
            scales = np.atleast_1d(scale).astype(np.float32)
            zeros = np.full(len(scales), zero, np.int64)
            tensor.quantization = table(
                "QuantizationParameters", scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        tensors.append(tensor)
        return tensor

    def add_constant(data: Array, scale: Array, axis: int) -> None:
        add(data, scale, axis=axis).buffer = len(buffers)
        buffers.append(table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))

    code, kind, fields, weights, channel_axis = _operator(problem)
    no_bias = np.zeros(len(problem.weight_scale), np.int32 if problem.quantized else np.float32)
    add(x, INPUT_SCALE, problem.offsets.input - 128)
    add_constant(weights, problem.weight_scale, channel_axis)
    add_constant(no_bias if problem.bias is None else problem.bias, problem.sum_scale, 0)
    add(np.empty(problem.shape.output, x.dtype), problem.output_scale, problem.offsets.output - 128)

    operator = table(
        "Operator",
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptions=table(kind, **fields),
        builtinOptionsType=getattr(schema.BuiltinOptions, kind),
    )
    graph = table("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=[operator])
    codes = [table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=1)]
    model = table("Model", version=3, buffers=buffers, operatorCodes=codes, subgraphs=[graph])
    builder = flatbuffers.Builder(weights.nbytes + 2**16)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
