"""Small ONNX models that hold every kind of node between them."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

_HEAD = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
_RNG = np.random.default_rng(0)
_CONSTANTS = {
    "filters": _RNG.normal(size=(4, 2, 3, 3)).astype(np.float32),
    "filters8": _RNG.integers(-128, 128, (4, 2, 3, 3), np.int8),
    "depthwise8": _RNG.integers(-128, 128, (4, 1, 3, 3), np.int8),
    "matrix": _RNG.normal(size=(4, 4)).astype(np.float32),
    "matrix8": _RNG.integers(-128, 128, (4, 4), np.int8),
    "four": np.float32([0.5, 0.25, 1, 2]),
    "bias": np.int32([1, -200, 30, 4]),
    "zeros": np.zeros(4, np.int8),
    "s": np.float32(0.05),
    "t": np.float32(6),
    "z": np.uint8(128),
    "zero8": np.int8(0),
    "i0": np.int64([0]),
    "i1": np.int64([1]),
    "minus": np.int64([-1]),
    "plane": np.int64([2, 3]),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 2, 0]),
}
_GRAPHS = {
    "dense": """(float[N, 4] x) => (float[N, 4] y) {
        a = Gemm <alpha = 2.0, transB = 1> (x, matrix, four)
        b = LeakyRelu <alpha = 0.1> (a)
        c = MatMul (b, matrix)
        d = Sum (c, x, four)
        y = Softmax <axis = 1> (d) }""",
    "convolution": """(float[N, 2, 6, 6] x) => (float[N, 4] y) {
        a = Pad (x, pads, s)
        b = Conv <strides = [2, 1], pads = [1, 1, 1, 1], dilations = [1, 2], group = 1>
            (a, filters, four)
        c = BatchNormalization <epsilon = 0.001> (b, four, four, four, four)
        d = Clip (c, s, t)
        e = GlobalAveragePool (d)
        y = Flatten <axis = 1> (e) }""",
    "pools": """(float[1, 2, H, W] x) => (float[1, 4] y) {
        a = MaxPool <kernel_shape = [2, 2], strides = [1, 1], dilations = [1, 1]> (x)
        b = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1> (a)
        c = Concat <axis = 1> (a, b)
        d = HardSwish (c)
        y = ReduceMean <keepdims = 0> (d, plane) }""",
    "shapes": """(float[N, 2, 4] x) => (float[N, 8] y) {
        a = Shape (x)
        b = Gather <axis = 0> (a, i0)
        c = Slice (a, i1, minus, i0, i1)
        d = Div (c, c)
        e = Concat <axis = 0> (b, d, minus)
        f = Transpose <perm = [0, 2, 1]> (x)
        g = Reshape (f, e)
        h = Squeeze (g, i1)
        k = ConstantOfShape <value = float[1] {2}> (i1)
        l = Constant <value_ints = [3]> ()
        m = Cast <to = 1> (l)
        n = Mul (k, m)
        y = Sub (h, n) }""",
    "parts": """(float[N, 6, 4] x) => (float[N, 2, 4] y) {
        a = Slice (x, i1, minus, i1, i1)
        b = Gather <axis = 1> (a, plane)
        c = Tanh (b)
        y = Mul (b, c) }""",
    "qdq": """(float[N, 2, 5, 5] x) => (float[N, 4, 3, 3] y) {
        a = QuantizeLinear (x, s, z)
        b = DequantizeLinear (a, s, z)
        w = DequantizeLinear <axis = 0> (filters8, four, zeros)
        c = Conv <kernel_shape = [3, 3], auto_pad = "VALID"> (b, w, four)
        d = Relu (c)
        e = QuantizeLinear (d, t, z)
        f = DequantizeLinear (e, t, z)
        g = Sigmoid (f)
        h = QuantizeLinear (g, s, z)
        i = DequantizeLinear (h, s, z)
        j = Add (f, i)
        k = QuantizeLinear (j, t, z)
        y = DequantizeLinear (k, t, z) }""",
    "qoperator": """(uint8[N, 4, 5, 5] x) => (uint8[N, 4] y) {
        a = QLinearConv <group = 4, pads = [1, 1, 1, 1], strides = [1, 1]>
            (x, s, z, depthwise8, four, zeros, t, z, bias)
        b = com.microsoft.QLinearMul (a, t, z, x, s, z, t, z)
        c = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1], strides = [2, 2]> (b)
        d = com.microsoft.QLinearAveragePool <kernel_shape = [3, 3]> (c, t, z, t, z)
        e = Flatten (d)
        f = QLinearMatMul (e, t, z, matrix8, s, zero8, t, z)
        y = com.microsoft.QLinearSoftmax <axis = -1, opset = 13> (f, t, z, s, z) }""",
    "masks": """(int64[N, 4] x) => (int64[N, 2] y, float[N, 2] v) {
        a, b = Split <axis = 1, num_outputs = 2> (x)
        c = Cast <to = 9> (a)
        d = Not (c)
        y = Cast <to = 7> (d)
        e = Shape (b)
        f = Equal (e, minus)
        g = Where (f, i1, e)
        h = Reshape (b, g)
        k = Cast <to = 6> (h)
        l = Add (k, k)
        v = Cast <to = 1> (l) }""",
    "integer": """(uint8[1, 2, 3, 6] x) => (int32[1, 4, 1, 4] y, int32[1, 9, 4] v) {
        y = ConvInteger (x, filters8, z, zero8)
        to = Constant <value = int64[2] {-1, 4}> ()
        a = Reshape (x, to)
        b = Unsqueeze (a, i0)
        v = MatMulInteger (b, matrix8, z, zero8) }""",
}


def model(name):
    proto = onnx.parser.parse_model(f"{_HEAD} {name} {_GRAPHS[name]}")
    used = {operand for node in proto.graph.node for operand in node.input}
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), key)
        for key, array in _CONSTANTS.items()
        if key in used
    )
    return proto.SerializeToString()


MODELS = {name: model(name) for name in _GRAPHS}
