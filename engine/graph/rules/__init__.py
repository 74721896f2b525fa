"""How each ONNX operator is lowered. To add one, name it here and in signatures.py."""

from collections.abc import Callable

from gemmserve.engine.graph import shapes
from gemmserve.engine.graph.call import Call
from gemmserve.engine.graph.placed import Placed
from gemmserve.engine.graph.rules import elementwise, linear, movement, parts, pools, products

RULES: dict[str, Callable[[Call], Placed]] = {
    "Conv": products.conv,
    "ConvInteger": products.conv_integer,
    "Gemm": products.gemm,
    "MatMul": products.matmul,
    "MatMulInteger": products.matmul_integer,
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), pools.max_pool),
    "AveragePool": pools.average_pool,
    "GlobalAveragePool": pools.global_average_pool,
    "ReduceMean": pools.reduce_mean,
    **dict.fromkeys(("Add", "Sum"), elementwise.add),
    "Sub": elementwise.subtract,
    "Mul": elementwise.multiply,
    **dict.fromkeys(("Relu", "Clip"), elementwise.clamp),
    **dict.fromkeys(elementwise.CURVES, elementwise.curve),
    "HardSigmoid": elementwise.hard_sigmoid,
    "BatchNormalization": elementwise.batch_normalization,
    "Softmax": elementwise.softmax,
    "QuantizeLinear": linear.quantize,
    "DequantizeLinear": linear.dequantize,
    "Cast": linear.cast,
    **dict.fromkeys(shapes.RESHAPES, movement.reshape),
    "Transpose": movement.transpose,
    "Dropout": movement.dropout,
    "Concat": movement.concat,
    "Pad": movement.pad,
    "Slice": parts.slice_,
    "Gather": parts.gather,
}
