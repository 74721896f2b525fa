"""Operators with random attributes. Each takes a `Draw`, adds its nodes and names their result."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from tests.engine.importers.networks import Net


@dataclass
class Draw:
    net: Net
    x: str
    shape: tuple  # of `x`, for a batch of one

    def number(self, low, high):
        return int(self.net.random.integers(low, high + 1))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def axis(self):
        """Seldom the batch's."""
        return self.pick(0, *[*range(1, len(self.shape))] * 2)

    def operand(self):
        lengths = self.shape[self.number(0, len(self.shape)) :]
        return self.net.normal(*(self.pick(n, n, 1) for n in lengths))

    def floats(self, name):
        return self.net.Cast(name, to=TensorProto.FLOAT)

    def indices(self, length):
        """They come from the data, and have its shape."""
        whole = self.net.Cast(self.net.Mul(self.x, np.float32(4)), to=TensorProto.INT64)
        return self.net.Mod(whole, np.int64(length), fmod=1)

    def batch(self):
        return self.net.Slice(self.net.Shape(self.x), [0], [1])


def formula(d):
    net, x = d.net, d.x
    return d.pick(
        lambda: getattr(net, d.pick("Erf", "Gelu", "Elu", "Softplus", "Mish", "Sin", "Neg"))(x),
        lambda: getattr(net, d.pick("Min", "Max", "PRelu", "Sub", "Mul", "Add"))(x, d.operand()),
        lambda: net.Div(d.operand(), net.Sqrt(net.Add(net.Pow(x, np.float32(2)), np.float32(1)))),
        lambda: net.Where(net.Greater(x, d.operand()), x, d.operand()),
        lambda: net.Mul(x, net.Sigmoid(net.ReduceMax(x, [d.axis()]))),
    )()


def reduction(d):
    op = d.pick("Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    return getattr(d.net, f"Reduce{op}")(d.x, list({d.axis(), d.axis()}), keepdims=d.number(0, 1))


def ranking(d):
    net, axis, flag = d.net, d.axis(), lambda: d.number(0, 1)
    if flag():
        find = getattr(net, d.pick("ArgMax", "ArgMin"))
        return d.floats(find(d.x, axis=axis, keepdims=flag(), select_last_index=flag()))
    values = net.TopK(d.x, [d.number(1, d.shape[axis])], axis=axis, largest=flag())
    net.nodes[-1].output.append(f"{values}_indices")
    return net.Add(values, d.floats(f"{values}_indices"))


def running_sum(d):
    return d.net.CumSum(d.x, np.int64(d.axis()), exclusive=d.number(0, 1), reverse=d.number(0, 1))


def norm(d):
    net, x, axis, channels = d.net, d.x, d.number(1, len(d.shape) - 1), d.shape[1]
    row, groups = d.shape[axis:], math.gcd(channels, d.pick(1, 2, 4))
    return d.pick(
        lambda: net.LayerNormalization(x, *net.normal(2, *row), axis=axis),
        lambda: net.RMSNormalization(x, net.normal(*row), axis=axis),
        lambda: net.InstanceNormalization(x, *net.normal(2, channels)),
        lambda: net.GroupNormalization(x, *net.normal(2, channels), num_groups=groups),
        lambda: net.LpNormalization(x, axis=axis, p=d.number(1, 2)),
        lambda: net.LogSoftmax(x, axis=d.axis()),
    )()


def gather(d):
    net, x, axis = d.net, d.x, d.axis()
    length, rank = d.shape[axis], len(d.shape)
    pairs = lambda: net.Slice(d.indices(min(d.shape[1:3])), [0], [2], [rank - 1])  # noqa: E731
    return d.pick(
        lambda: net.Gather(x, net.random.integers(-length, length, (2, 3)), axis=axis),
        lambda: net.Gather(net.normal(5, 3), d.indices(3), axis=d.number(0, 1)),
        lambda: net.Gather(x, net.ReduceMax(d.indices(length), [1, 2], keepdims=0), axis=axis),
        lambda: net.GatherElements(x, d.indices(length), axis=axis),
        lambda: net.GatherElements(x, net.Slice(d.indices(length), [1], [9], [2]), axis=axis),
        lambda: net.GatherND(x, pairs(), batch_dims=1),
        lambda: net.GatherND(net.normal(*d.shape[1:]), pairs()),
    )()


def repeat(d):
    net, x, rest = d.net, d.x, list(d.shape[1:])
    wanted = net.Concat(d.batch(), [1, *rest[1:]], axis=0)
    # As PyTorch exports `token.expand(batch, -1, …)`.
    loose = net.Concat(d.batch(), [-1] * len(rest), axis=0)
    loose = net.Where(net.Equal(loose, np.int64(-1)), np.int64(1), loose)
    one = helper.make_tensor("value", TensorProto.FLOAT, [1], [1.5])
    return d.pick(
        lambda: net.Tile(x, [d.pick(1, 1, 1, 2), *d.numbers(1, 2, len(rest))]),
        lambda: net.Expand(net.ReduceMax(x, [d.axis()]), net.Shape(x)),
        lambda: net.Expand(x, [2, *[1] * len(d.shape)]),
        lambda: net.Concat(net.Expand(net.normal(1, 1, *rest[1:]), loose), x, axis=1),
        lambda: net.Concat(x, net.ConstantOfShape(wanted, value=one), axis=1),
        lambda: net.Add(net.Expand(net.normal(rest[-1]), wanted), x),
        lambda: net.Add(x, d.floats(net.Size(x))),
    )()


def move(d):
    net, x, (_, channels, *plane) = d.net, d.x, d.shape
    pads = [*(0, d.number(0, 1), *d.numbers(0, 3, 2)), *(0, 0, *d.numbers(0, 3, 2))]
    return d.pick(
        lambda: net.Pad(x, pads, mode=d.pick("edge", "reflect", "wrap")),
        lambda: net.DepthToSpace(x, blocksize=2, mode=d.pick("DCR", "CRD")),
        lambda: net.SpaceToDepth(x, blocksize=2),
        lambda: net.Reshape(x, d.pick([0, channels, -1], [0, 2, -1, *plane], [0, -1, plane[-1]])),
        lambda: net.Trilu(x, np.int64(d.number(-2, 2)), upper=d.number(0, 1)),
    )()


def resize(d):
    modes = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    attributes = {
        "mode": d.pick("nearest", "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": d.pick(*modes.split()),
        "nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    if d.number(0, 1):
        scales = np.float32([1, 1, d.pick(0.5, 0.7, 1.5, 2), d.pick(0.6, 1, 2, 3)])
        return d.net.Resize(d.x, "", scales, **attributes)
    sizes = d.net.Concat(d.batch(), [d.shape[1], *d.numbers(2, 13, 2)], axis=0)
    return d.net.Resize(d.x, "", "", sizes, **attributes)


def conv_transpose(d, stored=lambda weights, bias: (weights, bias)):
    groups, strides = d.pick(1, 1, 2, d.shape[1]), d.numbers(1, 3, len(d.shape) - 2)
    outputs, size = d.number(1, 3), d.numbers(1, 5, len(strides))
    window = {
        "strides": strides,
        "dilations": [d.pick(1, 1, 2) for _ in size],
        "pads": [d.number(0, min(n, 2) - 1) for n in size * 2],
        "output_padding": [d.number(0, stride - 1) for stride in strides],
    }
    weights = d.net.normal(d.shape[1], outputs, *size, deviation=0.3)
    constants = stored(weights, d.net.normal(groups * outputs))[: d.pick(1, 2, 2)]
    return d.net.ConvTranspose(d.x, *constants, group=groups, **window)


def einsum(d):
    net, x, (_, channels, height, width) = d.net, d.x, d.shape
    return d.pick(
        lambda: net.Einsum(x, x, equation=d.pick("nchw,ndhw->ncd", "nchw,mchv->nmwv", "...w,...w")),
        lambda: net.Einsum(net.normal(3, channels), x, equation="oc, nchw -> nohw"),
        lambda: net.Einsum(x, net.normal(height, 2, width), equation="nchw,hkw->nkh"),
        lambda: net.Einsum(x, equation=d.pick("nchw->nwc", "n...w->w...", "nchw")),
    )()


def grid_sample(d):
    grid = d.net.Transpose(d.net.Slice(d.x, [0], [2], [1]), perm=[0, 3, 2, 1])
    attributes = {"mode": d.pick("linear", "nearest"), "align_corners": d.number(0, 1)}
    padding = d.pick("zeros", "border", "reflection")
    return d.net.GridSample(d.x, grid, padding_mode=padding, **attributes)


LAYERS = (
    *(formula, reduction, ranking, running_sum, norm, gather, repeat, move),
    *(resize, conv_transpose, einsum, grid_sample),
)
