"""Programs of many steps, whose intermediates are reshaped, read twice and share memory."""

import math

import numpy as np

from gemmserve.kernels import steps
from gemmserve.kernels.buffers import FLOAT32, INT8, INT32, Buffer, Constant
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import FloatStage, IntegerStage, Residual, Rule, type_range
from tests.kernels.cases.draw import BYTES, family


class Network:
    """Appends steps. Each method returns what its step writes."""

    def __init__(self, draw):
        self.draw, self.steps = draw, []
        self.dtype = draw.pick(*BYTES)
        self.low, self.high = type_range(self.dtype)
        self.middle = self.low + 128

    def append(self, kind, dtype, shape, **fields):
        output = Buffer(dtype, shape)
        self.steps.append(kind(output=output, **fields))
        return output

    def conv(self, x, filters, size, addend=None):
        draw, dtype = self.draw, self.dtype
        weights = draw.integers(INT8, (filters, size, size, x.shape[3]), "uniform")
        multipliers = draw.real(0.5, 1.5, filters) / (74 * math.sqrt(weights[0].size))
        stage = IntegerStage(
            bias=Constant.of(draw.bias(filters, 1000)),
            rescale=rescale_by(draw.pick(*Rule), multipliers),
            zero_point=self.middle,
            low=self.low,
            high=self.high,
            residual=addend and Residual(addend, draw.quantized_sum(*[dtype] * 3), draw.chance()),
        )
        fields = {"input": x, "weights": Constant.of(weights), "input_zero_point": self.middle}
        window = steps.Window((size, size), padding=(size // 2, size // 2))
        shape = (*x.shape[:3], filters)
        return self.append(steps.Conv, dtype, shape, **fields, stage=stage, window=window)

    def image(self, batch, channels, side):
        """Quantizes a float NCHW input and turns it to NHWC."""
        area = side * side
        x = self.draw.input(self.draw.floats((batch, channels, side, side))).reshape(1, 1, -1)
        levels = steps.Levels(
            zero_point=np.int32([self.middle]), low=np.int32([self.low]), high=np.int32([self.high])
        )
        fields = {"scale": np.float32([0.02]), "levels": levels, "label": "image"}
        x = self.append(steps.Quantize, self.dtype, x.shape, input=x, **fields)
        shape, strides = (batch, area, channels), (channels * area, 1, area)
        x = self.append(steps.Copy, self.dtype, shape, input=x, strides=strides)
        return x.reshape(batch, side, side, channels)

    def block(self, x):
        draw, dtype, channels = self.draw, self.dtype, x.shape[3]
        branch = self.conv(x, channels, draw.pick(1, 3))
        match draw.pick("residual", "add", "concat", "pool"):
            case "residual":
                return self.conv(branch, channels, 3, addend=x)
            case "add":
                by = draw.quantized_sum(dtype, dtype, dtype)
                return self.append(steps.Add, dtype, x.shape, a=x, b=branch, sum=by)
            case "concat":
                inputs = x.reshape(-1, channels), branch.reshape(-1, channels)
                shape, tables = (x.size // channels, 2 * channels), (None, draw.table(dtype))
                joined = self.append(steps.Concat, dtype, shape, inputs=inputs, tables=tables)
                return self.conv(joined.reshape(*x.shape[:3], -1), draw.length(40), 1)
            case "pool":
                window, plane = draw.window(*x.shape[1:3], (2, 2), (2, 2), (1, 1))
                shape = (x.shape[0], *plane, channels)
                return self.append(steps.MaxPool, dtype, shape, input=branch, window=window)

    def scores(self, x, classes):
        """Float rows against int8 rows, and the best three of each."""
        draw, (rows, depth) = self.draw, x.shape
        scale = Buffer(FLOAT32, (rows,))
        x = self.append(steps.QuantizeRows, INT8, x.shape, input=x, scale=scale, label="a")
        weights = Constant.of(draw.integers(INT8, (1, classes, depth), "uniform"))
        stage = FloatStage(scale=draw.real(1e-3, 1e-2, classes), row_scale=scale)
        fields = {"input": x.reshape(1, rows, depth), "weights": weights, "stage": stage}
        x = self.append(steps.Gemm, FLOAT32, (1, rows, classes), **fields, transposed=True)
        x = self.append(steps.Softmax, FLOAT32, (rows, classes), input=x.reshape(rows, classes))
        self.append(steps.TopK, FLOAT32, (rows, 3), input=x, indices=Buffer(INT32, (rows, 3)))


@family(10)
def network_of_convolutions(draw):
    """Only Conv and Copy."""
    network = Network(draw)
    shape = draw.between(1, 2), draw.between(5, 12), draw.between(5, 12), draw.length(33)
    x = network.conv(draw.input(draw.integers(network.dtype, shape, "uniform")), shape[3], 3)
    draw.exposed.append(x)
    for _ in range(3):
        x = network.conv(network.conv(x, draw.length(33), 1), shape[3], 3, addend=x)
    transposed = shape[3], x.size // shape[3]
    network.append(steps.Copy, x.dtype, transposed, input=x, strides=(1, shape[3]))
    draw.input(draw.floats(3))  # never read
    return network.steps


@family(10)
def network_classifier(draw):
    network, batch = Network(draw), draw.between(1, 4)
    x = network.conv(network.image(batch, 3, draw.between(6, 14)), draw.length(40), 3)
    for _ in range(4):
        x = network.block(x)
    draw.exposed.append(x)
    _, height, width, channels = x.shape
    fields = {"window": steps.Window((height, width)), "factor": np.float32([[2 / height / width]])}
    zero_points = dict.fromkeys(["input_zero_point", "output_zero_point"], network.middle)
    shape = batch, 1, 1, channels
    x = network.append(steps.AveragePool, x.dtype, shape, input=x, **fields, **zero_points)
    x = x.reshape(1, 1, -1)
    fields = {"input_zero_point": np.int32([network.middle]), "scale": np.float32([0.03])}
    x = network.append(steps.Dequantize, FLOAT32, x.shape, input=x, **fields).reshape(batch, -1)
    x = network.append(steps.Pointwise, FLOAT32, x.shape, input=x, curve=steps.Curve.TANH)
    network.scores(x, draw.between(3, 200))
    return network.steps
