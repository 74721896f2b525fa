"""Small ONNX models with random weights, and ONNX Runtime to quantize and to judge them."""

import logging
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gemmserve import GemmserveError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

IMAGE = ("batch", 3, 33, 31)
CLIENT_ERRORS = ("unreadable", "unsupported", "invalid", "too_large")


class Net:
    """`net.Relu("x")` adds a node and gives its output's name. Arrays become initializers."""

    def __init__(self, shape=IMAGE, dtype=np.float32, opset=17, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.opset = [], [], [], opset
        self.input("x", shape, dtype)

    def input(self, name, shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, array):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def __getattr__(self, op):
        def add(*inputs, **attributes):
            names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            output = f"{op.lower()}{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, names, [output], f"/{output}", **attributes))
            return output

        return add

    def normal(self, *shape, deviation=1.0):
        return self.random.normal(0, deviation, shape).astype(np.float32)

    def conv(self, x, inputs, outputs, size=(1, 1), stride=1, groups=1):
        depth = inputs // groups * size[0] * size[1]
        weights = self.normal(outputs, inputs // groups, *size, deviation=(2 / depth) ** 0.5)
        window = {"pads": [n // 2 for n in size] * 2, "strides": [stride] * 2, "group": groups}
        return self.Conv(x, weights, self.normal(outputs, deviation=0.1), **window)

    def norm(self, x, channels):
        gain, variance = self.random.uniform(0.5, 1.5, (2, channels)).astype(np.float32)
        bias, mean = self.normal(2, channels, deviation=0.2)
        return self.BatchNormalization(x, gain, bias, mean, variance)

    def linear(self, x, inputs, outputs=10):
        weights = self.normal(outputs, inputs, deviation=inputs**-0.5)
        return self.Gemm(x, weights, self.normal(outputs, deviation=0.1), transB=1)

    def model(self, output=None, dtype=np.float32):
        """Its output is `y`."""
        renamed = {output or self.nodes[-1].output[0]: "y"}
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        result = helper.make_tensor_value_info("y", kind, None)
        graph = helper.make_graph(self.nodes, "net", self.inputs, [result], self.initializers)
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def bytes(self, output=None, dtype=np.float32):
        return self.model(output, dtype).SerializeToString()


def resnet(net):
    x = net.Relu(net.conv("x", 3, 16, (7, 7), 2))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Relu(net.Add(net.conv(net.Relu(net.conv(x, 16, 16, (3, 3))), 16, 16, (3, 3)), x))
    y = net.conv(net.Relu(net.conv(net.Relu(net.conv(x, 16, 8)), 8, 8, (3, 3), 2)), 8, 32)
    x = net.Relu(net.Add(y, net.conv(x, 16, 32, stride=2)))
    net.linear(net.Flatten(net.GlobalAveragePool(x)), 32)


def mobilenet(net):
    def relu6(x):
        return net.Clip(x, np.float32(0), np.float32(6))

    x, channels = relu6(net.conv("x", 3, 8, (3, 3), 2)), 8
    for outputs, stride in ((12, 2), (12, 1), (20, 2)):
        wide = 3 * channels
        y = relu6(net.conv(relu6(net.conv(x, channels, wide)), wide, wide, (3, 3), stride, wide))
        y = net.conv(y, wide, outputs)
        x, channels = net.Add(x, y) if stride == 1 else y, outputs
    x = net.ReduceMean(relu6(net.conv(x, channels, 40)), axes=[2, 3])
    # As `x.view(x.size(0), -1)` is exported.
    batch = net.Unsqueeze(net.Gather(net.Shape(x), np.int64(0)), [0])
    net.linear(net.Reshape(x, net.Concat(batch, [-1], axis=0)), 40)


def squeezenet(net):
    x, channels = net.Relu(net.conv("x", 3, 16, (3, 3), 2)), 16
    for width in (8, 12):
        x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        x = net.Relu(net.conv(x, channels, 6))
        branches = [net.Relu(net.conv(x, 6, width, (size, size))) for size in (1, 3)]
        x, channels = net.Concat(*branches, axis=1), 2 * width
    net.Flatten(net.GlobalAveragePool(net.Relu(net.conv(net.Dropout(x), channels, 10))))


def inception(net):
    def layer(x, *shape):
        return net.Relu(net.conv(x, *shape))

    # As torchvision's published models adjust each colour.
    colours = [net.Unsqueeze(net.Gather("x", np.int64(index), axis=1), [1]) for index in range(3)]
    colours = [net.Add(net.Mul(one, np.float32(0.458)), np.float32(-0.03)) for one in colours]
    x = layer(net.Concat(*colours, axis=1), 3, 16, (3, 3), 2)
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    factored = layer(layer(layer(x, 16, 6), 6, 6, (1, 7)), 6, 8, (7, 1))
    x = net.Concat(layer(x, 16, 8), layer(x, 16, 4, (5, 5)), factored, layer(pooled, 16, 4), axis=1)
    pooled = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Concat(layer(x, 24, 8, (3, 3), 2), pooled, axis=1)
    net.Softmax(net.linear(net.Flatten(net.GlobalAveragePool(x)), 32))


def densenet(net):
    x, channels = net.Relu(net.norm(net.conv("x", 3, 12, (7, 7), 2), 12)), 12
    for _ in range(2):
        y = net.conv(net.Relu(net.norm(x, channels)), channels, 16)
        y = net.conv(net.Relu(net.norm(y, 16)), 16, 6, (3, 3))
        x, channels = net.Concat(x, y, axis=1), channels + 6
    x = net.conv(net.Relu(net.norm(x, channels)), channels, 12)
    x = net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    net.linear(net.Flatten(net.GlobalAveragePool(net.Relu(net.norm(x, 12)))), 12)


def gated(net):
    """The remaining operators, with a squeeze-and-excitation block and a flattened plane."""
    x = net.HardSwish(net.conv("x", 3, 8, (3, 3), 4))
    x = net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(x), 8, 8)))
    x = net.Sum(net.LeakyRelu(net.conv(x, 8, 8), alpha=0.1), x, net.Tanh(x))
    x = net.Reshape(net.Transpose(net.Identity(x), perm=[0, 1, 3, 2]), [0, -1])
    net.Add(net.MatMul(x, net.normal(8 * 9 * 8, 10, deviation=0.04)), net.normal(10))


NETWORKS = {
    build.__name__: build for build in (resnet, mobilenet, squeezenet, inception, densenet, gated)
}


def images(count=3, seed=1):
    return np.random.default_rng(seed).normal(size=(count, *IMAGE[1:])).astype(np.float32)


@cache
def float_model(name, seed=0):
    NETWORKS[name](net := Net(seed=seed))
    return onnx.shape_inference.infer_shapes(net.model()).SerializeToString()


@cache
def quantized_model(name, form="QOperator", kind="QUInt8", per_channel=True, seed=0, **options):
    return quantize(float_model(name, seed), images(8, seed=2), form, kind, per_channel, **options)


def quantize(model, samples, form, kind="QUInt8", per_channel=True, **options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": samples}])

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            source, path = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            source.write_bytes(model)
            quantization.quantize_static(
                source,
                path,
                Reader(),
                quant_format=quantization.QuantFormat[form],
                activation_type=quantization.QuantType[kind],
                per_channel=per_channel,
                extra_options=options,
            )
            return path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def onnx_runtime(model, feed, outputs=None, optimize=True):
    """In its exact mode. Without `optimize`, it runs each node as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if optimize:
        options.add_session_config_entry("session.x64quantprecision", "1")
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run(outputs, feed)


def run(engine, model, x, **options):
    engine.models.put("model", model)
    return engine.infer("model", {"x": x}, **options)["y"].data


def refusal(engine, model, code=None):
    """The message with which an upload is refused."""
    if "refused" in engine.models.list():  # a test that failed has left it
        engine.models.delete("refused")
    with pytest.raises(GemmserveError) as caught:
        engine.models.put("refused", model if isinstance(model, bytes) else model.bytes())
    assert caught.value.code in ([code] if code else CLIENT_ERRORS)
    assert "refused" not in engine.models.list()
    return str(caught.value)
