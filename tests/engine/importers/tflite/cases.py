"""For each operator, a function that adds one node of a given type to a file, with random options.

Results have no declared shape, which LiteRT works out and we must too.
"""

import numpy as np

CASES = {}
LEVELS = np.arange(256)  # as either 8-bit type, every value
GATES = ("input", "forget", "cell", "output")


def case(*kinds):
    def register(function):
        CASES.update(dict.fromkeys(kinds, function))
        return function

    return register


def result(f, dtype, scale=0.05):
    return {"dtype": dtype, **f.levels(dtype, scale)}


def fused(f, dtype):
    return {"FusedActivationFunction": 0 if dtype == "int32" else f.pick(0, 0, 1, 2, 3)}


def image(f, dtype, channels=None):
    shape = (f.pick(1, 2), f.pick(7, 8, 11), f.pick(7, 10), channels or f.pick(1, 3, 20))
    return f.input(shape, dtype)


def shape_of(f, tensor):
    return f.tensors[tensor]["shape"]


def sliding(f):
    return {"Padding": f.pick(0, 1), "StrideH": f.pick(1, 2, 3), "StrideW": f.pick(1, 2)}


def product(f, x, shape, axis, depth):
    """The weights, the bias and the result."""
    dtype, count = f.tensors[x]["dtype"], shape[axis]
    if dtype == "float32":
        weights, bias = (f.constant(f.values(one, dtype)) for one in (shape, count))
        return weights, bias, {"dtype": dtype}
    levels = f.levels(dtype, 0.01)
    if dtype == "int8":
        each = levels["scale"] * f.rng.uniform(0.5, 2, count)
        levels = {"scale": f.pick(levels["scale"], each), "axis": axis}
    weights = f.constant(f.values(shape, dtype).clip(-127 * (dtype == "int8")), **levels)
    unit = np.float32(f.tensors[x]["scale"]) * np.float32(levels["scale"])
    bias = f.constant(f.rng.integers(-3000, 3000, count), "int32", scale=unit)
    return weights, bias, result(f, dtype, 0.04 * depth**0.5)


@case("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(f, kind, dtype):
    groups, size = f.pick(1, 1, 2), (f.pick(1, 2, 3), f.pick(1, 3))
    x = image(f, dtype, channels := groups * f.pick(1, 3, 10))
    options = sliding(f) | fused(f, dtype)
    options |= {"DilationHFactor": f.pick(1, 2, 3), "DilationWFactor": f.pick(1, 2)}
    shape, axis = (groups * f.pick(1, 9), *size, channels // groups), 0
    if kind == "DEPTHWISE_CONV_2D":
        options["DepthMultiplier"] = f.pick(1, 1, 2, 3)
        shape, axis = (1, *size, channels * options["DepthMultiplier"]), 3
    weights, bias, output = product(f, x, shape, axis, np.prod(shape) / shape[axis])
    f.add(kind, [x, weights, bias], output, **options)


@case("TRANSPOSE_CONV")
def transposed_conv(f, kind, dtype):
    x, options, size = image(f, dtype), sliding(f), np.array([f.pick(1, 2, 3, 4), f.pick(2, 3, 5)])
    batch, *plane, depth = shape_of(f, x)
    strides, count = np.array([options["StrideH"], options["StrideW"]]), f.pick(1, 6)
    slack = f.rng.integers(strides)
    plane = (np.array(plane) - 1) * strides + (size if options["Padding"] else 1) + slack
    weights, bias, output = product(f, x, (count, *size, depth), 0, depth * 3)
    inputs = [f.constant([batch, *plane, count]), weights, x, *[bias] * f.pick(0, 1)]
    f.add(kind, inputs, output, **options, **fused(f, dtype))


@case("FULLY_CONNECTED")
def dense(f, kind, dtype):
    depth, keep = f.pick(1, 6, 70), f.pick(False, True)
    x = f.input((f.pick(1, 3), f.pick(1, 40), depth * (1 if keep else f.pick(1, 2))), dtype)
    weights, bias, output = product(f, x, (f.pick(1, 5, 33), depth), 0, depth)
    f.add(kind, [x, weights, f.pick(bias, bias, -1)], output, KeepNumDims=keep, **fused(f, dtype))


@case("BATCH_MATMUL")
def matmul(f, kind, dtype):
    left, right = f.pick(False, True), f.pick(False, True)
    a = f.input((2, 3, *[9, 17][:: 1 - 2 * left]), dtype)
    b = f.input((*f.pick((), (3,), (2, 1), (2, 3)), *[17, 6][:: 1 - 2 * right]), dtype)
    f.add(kind, [a, b], result(f, dtype, 1.0), AdjX=left, AdjY=right)


@case("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(f, kind, dtype):
    size = {"FilterHeight": f.pick(1, 2, 3, 7), "FilterWidth": f.pick(2, 3, 4)}
    f.add(kind, [image(f, dtype)], **size, **sliding(f), **fused(f, dtype))


@case("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def reduce(f, kind, dtype):
    x = image(f, dtype) if kind != "REDUCE_PROD" else f.input((2, 1, 2, 1), dtype)
    axes = f.pick([1, 2], [2, 1], [-1], [0, 2], [1, 1, -3], [0, 1, 2, 3])
    scaled = {"MEAN": result(f, dtype, 0.02), "SUM": result(f, dtype, 0.5)}.get(kind, f.like(x))
    f.add(kind, [x, f.constant(axes)], f.pick(scaled, f.like(x)), KeepDims=f.pick(False, True))


@case("ARG_MAX", "ARG_MIN")
def index_of_extreme(f, kind, dtype):
    wide, table = f.pick(False, True), f"Arg{kind[4:].title()}Options"
    inputs, output = [image(f, dtype), f.constant(f.pick(0, 1, 3, -1))], ("int32", "int64")[wide]
    f.add(kind, inputs, {"dtype": output}, table=table, OutputType=(2, 4)[wide])


@case("SOFTMAX")
def softmax(f, kind, dtype):
    shape = f.pick((500, 2), (3, 30, 12), (4, 400), (7,))
    x = f.input(shape, dtype, **f.levels(dtype, f.pick(0.002, 0.05, 0.3, 40)))
    levels = {"scale": 1 / 256, "zero": np.iinfo(dtype).min} if dtype != "float32" else {}
    f.add(kind, [x], {"dtype": dtype, **levels}, Beta=f.pick(1.0, 1.0, 0.7, 2.5))


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(f, kind, dtype):
    x = f.pick(image(f, dtype), image(f, dtype), f.input((1, 1, 1, 5), dtype))
    size = [f.pick(1, 3, n, 2 * n, 3 * n + 2, 4 * n - 3) for n in shape_of(f, x)[1:3]]
    both = [(True, True)] * (kind != "RESIZE_BILINEAR")
    corners, centres = f.pick((False, False), (True, False), (False, True), *both)
    f.add(kind, [x, f.constant(size)], AlignCorners=corners, HalfPixelCenters=centres)


def two_operands(f, dtype):
    """In 8 bits, often every pair of values."""
    if dtype in ("int8", "uint8") and f.pick(False, True):
        return [f.input((256, 256), dtype, one.astype(dtype)) for one in (LEVELS, LEVELS[:, None])]
    shape = f.pick((), (5,), (2, 1, 1, 5), (3, 4, 1), (2, 3, 4, 5))
    values = f.values(shape, dtype)
    values = np.where(values == 0, 1, values).astype(dtype)
    other = f.constant(values, **f.levels(dtype)) if f.pick(0, 1) else f.input(shape, dtype, values)
    return [f.input((2, 3, 4, 5), dtype), other]


@case("ADD", "SUB", "MUL", "DIV")
def arithmetic(f, kind, dtype):
    operands = two_operands(f, dtype)[:: f.pick(1, -1) if kind != "DIV" else 1]
    f.add(kind, operands, result(f, dtype, 0.3 if kind == "MUL" else 0.07), **fused(f, dtype))


@case("PRELU", "SQUARED_DIFFERENCE", "MINIMUM", "MAXIMUM", "FLOOR_DIV", "FLOOR_MOD")
def pair(f, kind, dtype):
    f.add(kind, two_operands(f, dtype), result(f, dtype, 0.1 if kind == "PRELU" else 0.6))


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
@case("LOGICAL_AND", "LOGICAL_OR")
def comparison(f, kind, dtype):
    operands = [f.input(shape, dtype, f.rng.integers(3, size=shape)) for shape in ((6, 5), (5,))]
    f.add(kind, operands, {"dtype": "bool"})


@case("POW")
def power(f, kind, dtype):
    f.add(kind, [f.input((9,), dtype, abs(f.values(9, dtype))), f.input((9,), dtype)])


@case("ADD_N")
def add_all(f, kind, dtype):
    f.add(kind, [f.input((3, 5), dtype) for _ in range(f.pick(2, 4))])


@case("SELECT_V2")
def select(f, kind, dtype):
    x = f.input((4, 5), dtype)
    f.add(kind, [f.input((4, 1), "bool"), x, f.input((5,), **f.like(x))], f.like(x))


@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC")
@case("TANH", "ABS", "EXP", "ELU", "GELU", "SQRT", "RSQRT", "LOG", "SIN", "COS", "FLOOR", "CEIL")
@case("ROUND", "NEG", "SQUARE", "LOGICAL_NOT", "LOG_SOFTMAX", "L2_NORMALIZATION")
def function(f, kind, dtype):
    levels = f.levels(dtype, f.pick(0.005, 0.05, 0.2))
    data = LEVELS.astype(dtype) if levels else f.values(256, dtype)
    if kind in ("SQRT", "RSQRT", "LOG"):
        data = data.clip(levels["zero"]) if levels else abs(data)
    output = result(f, dtype, f.pick(0.01, 0.05))
    if levels and kind == "LOGISTIC":
        output |= {"scale": 1 / 256, "zero": np.iinfo(dtype).min}
    options = {
        "LEAKY_RELU": {"Alpha": f.pick(0.1, 0.25, 1.3)},
        "GELU": {"Approximate": f.pick(False, True)},
    }
    x = f.input((8, 32), dtype, data.reshape(8, 32), **levels)
    f.add(kind, [x], output, **options.get(kind, {}))


@case("QUANTIZE")
def quantize(f, kind, dtype):
    data = (LEVELS - 128) / 64 if dtype == "float32" else LEVELS.astype(dtype)
    f.add(kind, [f.input((256,), dtype, data)], result(f, f.pick("int8", "uint8")))


@case("DEQUANTIZE")
def dequantize(f, kind, dtype):
    """Of weights, too."""
    levels = {"int16": {"scale": 0.003}, "int8": {"scale": [0.1, 0.2, 0.7], "axis": 1}}
    weights = f.constant(f.values((4, 3), dtype), **levels.get(dtype, f.levels(dtype)))
    weights = f.add(kind, [weights], {"dtype": "float32", "shape": (4, 3)})
    x = f.input((2, 3), "float32")
    if dtype in ("int8", "uint8"):
        x = f.add(kind, [f.input((2, 3), dtype)], {"dtype": "float32"})
    f.add("FULLY_CONNECTED", [x, weights, -1], {"dtype": "float32"}, KeepNumDims=False)


@case("CAST")
def cast(f, kind, dtype):
    """A float that does not fit is undefined in LiteRT."""
    x = f.input((40,), dtype)
    for other in ("float32", "int8", "int16", "int32", "int64", "bool", "uint8"):
        if other != dtype and (dtype, other) != ("float32", "uint8"):
            f.add(kind, [x], {"dtype": other})


@case("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "BROADCAST_TO", "REVERSE_V2")
@case("SLICE", "GATHER", "GATHER_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SPACE_TO_BATCH_ND")
@case("BATCH_TO_SPACE_ND", "PAD", "PADV2", "MIRROR_PAD")
def movement(f, kind, dtype):
    x, pads = f.input((4, 2, 6, 4), dtype), [[0, 1], [1, 0], [2, 3], [0, 0]]
    parameters, options = {
        "RESHAPE": f.pick(([[4, -1]], {}), ([], {"NewShape": np.int32([-1, 3, 8])})),
        "EXPAND_DIMS": ([f.pick(0, 2, -1)], {}),
        "TRANSPOSE": ([f.rng.permutation(4).tolist()], {}),
        "TILE": ([[1, 3, 1, 2]], {}),
        "BROADCAST_TO": ([[3, 4, 2, 6, 4]], {}),
        "REVERSE_V2": ([f.pick([1], [-2], [2, 3])], {}),
        "SLICE": ([[0, 1, 2, 0], [-1, 1, 3, 2]], {}),
        "GATHER": ([f.pick(1, [[0, 1], [1, 1]])], {"Axis": f.pick(0, 2, -1)}),
        "GATHER_ND": ([f.pick([[3, 1], [0, 0], [2, 1]], [[[1, 0, 5, 3]]])], {}),
        "SPACE_TO_BATCH_ND": ([[2, 2], [[1, 1], [0, 2]]], {}),
        "BATCH_TO_SPACE_ND": ([[2, 2], [[0, 1], [2, 1]]], {}),
        "MIRROR_PAD": ([pads], {"Mode": f.pick(0, 1)}),
        "PAD": ([pads], {}),
        "PADV2": ([pads], {}),
        "SQUEEZE": ([], {"SqueezeDims": np.int32(f.pick([], [1], [-1, 1]))}),
    }.get(kind, ([], {"BlockSize": 2}))
    x = f.input((3, 1, 5, 1), dtype) if kind == "SQUEEZE" else x
    fill = [f.constant(f.values((), dtype), **f.like(x))] * (kind == "PADV2")
    f.add(kind, [x, *map(f.constant, parameters), *fill], **options)


@case("STRIDED_SLICE")
def strided_slice(f, kind, dtype):
    spans = [(1, 4, 1), (-4, -1, 2), (4, 0, -1), (-1, -9, -2), (0, 9, 3)]
    roles = [f.pick("", "", "Begin", "End", "ShrinkAxis") for _ in range(f.pick(1, 2, 3))]
    for role in f.pick([], ["Ellipsis"], ["NewAxis"], ["NewAxis", "Ellipsis"]):
        roles.insert(f.rng.integers(len(roles) + 1), role)
    bounds = [f.pick((2, 3, 1), (-1, 0, 1)) if r == "ShrinkAxis" else f.pick(*spans) for r in roles]
    masks = {f"{r}Mask": sum(1 << i for i, one in enumerate(roles) if one == r) for r in roles if r}
    x = f.input((5, 6, 5, 7), dtype)
    f.add(kind, [x, *map(f.constant, zip(*bounds, strict=True))], Offset=False, **masks)


@case("CONCATENATION", "PACK")
def join(f, kind, dtype):
    x = f.input((2, 3, 50), dtype)
    levels = f.like(x) | (f.levels(dtype) if (kind, dtype) == ("CONCATENATION", "uint8") else {})
    parts = [x, f.input((2, 3, 50), **levels), f.constant(f.values((2, 3, 50), dtype), **levels)]
    f.add(kind, parts, Axis=f.pick(0, 1, -1), **({"ValuesCount": 3} if kind == "PACK" else {}))


@case("SPLIT", "SPLIT_V", "UNPACK")
def parts(f, kind, dtype):
    x, axis = f.input((2, 3, 9), dtype), f.constant(f.pick(2, -1))
    inputs, options = {
        "SPLIT": ([axis, x], {"table": "SplitOptions", "NumSplits": 3}),
        "SPLIT_V": (
            [x, f.constant(f.pick([2, 3, 4], [2, -1, 4], [-1, 1, 2], [1, 1, -1])), axis],
            {"table": "SplitVOptions", "NumSplits": 3},
        ),
        "UNPACK": ([x], {"Num": 3, "Axis": f.pick(1, -2)}),
    }[kind]
    f.add(kind, inputs, *[f.like(x)] * 3, **options)


@case("SHAPE", "FILL")
def shapes(f, kind, dtype):
    x = f.input((3, 1, 4), dtype)
    shape = f.add("SHAPE", [x], {"dtype": "int32"}, table="ShapeOptions", OutType=2)
    f.add("FILL", [shape, f.constant(f.values((), dtype), **f.like(x))], f.like(x))


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def lstm(f, kind, dtype, batch=3, signature=None):
    coupled, normed, projects, time_major = (f.pick(False, True) for _ in range(4))
    cells, outputs, gates = 20, 7 if projects else 20, GATES[coupled:]
    shape = (batch, 5) if kind == "LSTM" else (4, batch, 5) if time_major else (batch, 4, 5)
    x = f.input(shape, dtype, **f.levels(dtype, 0.02))

    def weights(shape, dtype, scale):
        values = f.values(shape, "int8").clip(-127).astype(dtype) * {"int8": 1}.get(dtype, 50)
        return f.constant(values, scale=scale * f.rng.uniform(0.6, 1.6))

    def each_gate(*fields):
        return [weights(*fields) if gate in gates else -1 for gate in GATES]

    state = {"dtype": dtype, "scale": 0.008, "zero": f.pick(0, -5)}
    hidden = {"dtype": dtype, "scale": 0.007, "zero": f.pick(0, 9)} if projects else state
    inputs = [x, *each_gate((cells, 5), dtype, 0.004), *each_gate((cells, outputs), dtype, 0.003)]
    inputs += [-1, -1, -1, *each_gate(cells, "int32", 1e-4)]
    projection = weights((outputs, cells), dtype, 0.004), f.pick(-1, weights(outputs, "int32", 1))
    inputs += projection if projects else (-1, -1)
    inputs.append(f.tensor(shape=(batch, outputs), variable=True, **state))
    inputs.append(f.tensor("int16", (batch, cells), variable=True, scale=2.0 ** f.pick(-11, -14)))
    inputs += each_gate(cells, "int16", 2e-4) if normed else [-1] * 4
    scaled = [f.tensor("int16", (0,), scale=f.pick(2**-12, 3e-4)) for _ in GATES]
    options = {"CellClip": f.pick(0.0, 0.8, 10.0), "ProjClip": f.pick(0.0, 0.3)}
    options |= {"FusedActivationFunction": 4} | (
        {} if kind == "LSTM" else {"TimeMajor": time_major}
    )
    f.add(kind, inputs, state, intermediates=[*scaled, f.tensor(shape=(0,), **hidden)], **options)
