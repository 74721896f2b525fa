"""ONNX's own test cases for every operator that a model may hold, and other published vectors."""

import importlib
import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as generated

from gemmserve import GemmserveError
from gemmserve.engine.importers.onnx import operators
from tests.conformance import vectors
from tests.engine.importers.networks import Net, run

# Each case of Cast has a type that no tensor here can have.
OPERATORS = sorted(name for name in operators.OPERATORS if "." not in name and name != "Cast")
MODULES = {"BatchNormalization": "batch_normalization", "Not": "not_"}

# The inputs that arrive with a request, where that is not just the first. The others are
# parameters, such as scales and axes, which the cases feed but a model must hold as constants.
FED = {
    **dict.fromkeys(("Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "Sum", "Concat"), range(9)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (0, 1)),
    "QLinearConv": (0, 3, 8),
    "QLinearMatMul": (0, 3),
    **dict.fromkeys(("ConstantOfShape", "Div", "Equal", "Where"), ()),
}

# Every case that matches is refused at upload. Every other one must pass.
REFUSED = {
    "three dimensions": r"_(max|average)pool_3d",
    "other integer types": r"linear_(uint16|u?int[24])$|div_uint(16|32|64)",
    "other types": r"e4m3|e5m2|float4|float16|_sequence|_opt$|_string",
    "integers that wrap": r"(add|sub|mul)_u?int",
    "scales by blocks": r"blocked",
    "second outputs": r"argmax|mask",
    "training": r"training",
    "padding that is not a constant": r"edge|reflect|wrap|negative_pad_axes",
    "empty tensors": r"_empty|zero_size|allowzero|int_shape_zero|clip_end_neg"
    r"|start_greater|start_out_of",
}


@cache
def cases(op):
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{generated.__name__}.{MODULES.get(op, op.lower())}")
    return [
        case
        for case in generated._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [op] and "expanded" not in case.name
    ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, op):
    """The model with its parameters as constants, its inputs, and the expected outputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, (given, expected), feed = model.graph, case.data_sets[0], {}
    expected = [as_array(value) for value in expected]
    model.opset_import[0].version = max(model.opset_import[0].version, 9)  # Not has never changed
    for value, data in zip(list(graph.input), map(as_array, given), strict=True):
        if list(graph.node[0].input).index(value.name) in FED.get(op, (0,)):
            feed[value.name] = data
        else:
            graph.input.remove(value)
            graph.initializer.append(numpy_helper.from_array(np.asarray(data), value.name))
    if not feed:
        feed["unused"] = np.float32(0)
        graph.input.append(helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, []))
    return model.SerializeToString(), feed, expected


@pytest.mark.parametrize("op", OPERATORS)
def test_node_cases(engine, op):
    passed = 0
    for case in cases(op):
        model, feed, expected = prepared(case, op)
        if re.search("|".join(REFUSED.values()), case.name):
            with pytest.raises(GemmserveError) as refusal:
                engine.models.put("case", model)
            assert refusal.value.code == "unsupported", case.name
            continue
        engine.models.put("case", model)
        results = engine.infer("case", feed)
        for result, wanted in zip(results.values(), expected, strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), case.name
            if wanted.dtype == np.float32:
                assert_allclose(result.data, wanted, case.rtol, case.atol, err_msg=case.name)
            else:
                assert_array_equal(result.data, wanted, case.name)
        passed += 1
    assert passed


def test_max_pool_vectors(each_engine):
    for name, case in vectors("maxpool").items():
        x, y = (
            np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
            for tensor in (case["inputs"]["x"], case["expected"]["y"])
        )
        window = dict(case["attributes"])
        assert window.pop("layout") == "NCHW"
        net = Net(x.shape, x.dtype)
        net.MaxPool("x", kernel_shape=window.pop("kernel"), **window)
        assert_array_equal(run(each_engine, net.bytes(dtype=y.dtype), x), y, name, strict=True)
