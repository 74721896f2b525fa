"""A problem as an ONNX model of one float or QLinear operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from benchmarks.harness.problems import INPUT_SCALE, Problem
from benchmarks.harness.shapes import Conv


def onnx_model(
    problem: Problem, channels_last: bool = True, unsigned_weights: bool = False
) -> bytes:
    x = problem.input if channels_last else problem.input.transpose(0, 3, 1, 2)
    nodes = [_operator(problem)]
    if channels_last and isinstance(problem.shape, Conv):
        # Runtimes fold these two into an NHWC kernel.
        nodes.insert(0, helper.make_node("Transpose", ["nhwc_x"], ["x"], perm=[0, 3, 1, 2]))
        nodes.append(helper.make_node("Transpose", ["y"], ["nhwc_y"], perm=[0, 2, 3, 1]))
    constants = _constants(problem)
    if unsigned_weights:
        constants |= {name: constants[name].view(np.uint8) ^ 128 for name in ("w", "w_zero")}
    used = [name for node in nodes for name in node.input if name in constants]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(nodes[0].input[0], kind, x.shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], kind, None)],
        [numpy_helper.from_array(np.asarray(constants[name]), name) for name in used],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())


def _operator(problem: Problem) -> NodeProto:
    shape = problem.shape
    bias = [] if problem.bias is None else ["bias"]
    operands = ["x", "x_scale", "x_zero", "w", "w_scale", "w_zero"]
    result = ["y_scale", "y_zero"]
    if isinstance(shape, Conv):
        window: dict[str, Any] = {
            "kernel_shape": [shape.kernel] * 2,
            "strides": [shape.stride] * 2,
            "pads": [shape.pad] * 4,
            "group": shape.groups,
        }
        if problem.quantized:
            return helper.make_node("QLinearConv", operands + result + bias, ["y"], **window)
        return helper.make_node("Conv", ["x", "w", *bias], ["y"], **window)
    if not problem.quantized:
        return helper.make_node("Gemm" if bias else "MatMul", ["x", "w", *bias], ["y"])
    if bias:  # the standard operator takes none
        return helper.make_node("QGemm", operands + bias + result, ["y"], domain="com.microsoft")
    return helper.make_node("QLinearMatMul", operands + result, ["y"])


def _constants(problem: Problem) -> dict[str, Any]:
    return {
        "w": problem.weights,
        "bias": problem.bias,
        "x_scale": np.float32(INPUT_SCALE),
        "w_scale": problem.weight_scale,
        "y_scale": np.float32(problem.output_scale),
        "x_zero": np.uint8(problem.offsets.input),
        "w_zero": np.full(len(problem.weight_scale), problem.offsets.weights, np.int8),
        "y_zero": np.uint8(problem.offsets.output),
    }
