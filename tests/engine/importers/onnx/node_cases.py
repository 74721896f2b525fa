"""ONNX's node cases, from the installed package. Run as a module, it counts all their outcomes."""

import importlib
import pkgutil
import re
import warnings
from collections import Counter

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as generated

from gemmserve import Engine, GemmserveError
from gemmserve.engine.importers.onnx.operators import OPERATORS

MODULES = {
    module.name.replace("_", "").removesuffix("op"): module.name
    for module in pkgutil.iter_modules(generated.__path__)
}

# The inputs that the cases feed, but that a model must hold as constants.
PARAMETERS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), range(3)),
    **dict.fromkeys(("BatchNormalization", "CumSum", "Dropout", "TopK", "Trilu"), range(1, 5)),
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"), (1,)),
    **dict.fromkeys(("Pad", "Resize", "Slice", "Upsample"), range(1, 5)),
    "CastLike": (1,),  # only its type matters, and the cases leave it empty
    **{op: (1,) for op in OPERATORS if op.startswith("Reduce")},
    "ConvInteger": (3,),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (1, 2, 4, 5, 6, 7)),
}
TYPES = ("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "bool")
HALVES = {"float16": 2**-10, "bfloat16": 2**-7}  # each with its precision

# Of a listed operator, with listed types and nothing empty, only these may be refused.
EXCUSES = {
    "windows of three dimensions": r"_(maxpool|averagepool|convtranspose)_3d",
    "the indices of a pool, or a mask of Dropout": r"maxpool_with_argmax|dropout.*mask",
    "training": r"training",
}


def cases(op):
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{generated.__name__}.{MODULES[op.lower()]}")
    return [case for case in plain_cases() if case.model.graph.node[0].op_type == op]


def plain_cases():
    """Without the copies in which an operator is expanded into others."""
    return [case for case in generated._NodeTestCases if "_expanded" not in case.name]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def excuse(case):
    """Why it may be refused, if it may."""
    tensors = [as_array(value) for values in case.data_sets[0] for value in values]
    if any(node.op_type not in OPERATORS for node in case.model.graph.node):
        return "other operators"
    if not all(isinstance(one, np.ndarray | np.generic) for one in tensors):
        return "other types"
    if any(one.dtype.name not in (*TYPES, *HALVES) for one in tensors):
        return "other types"
    inputs, outputs = case.data_sets[0]
    if not all(as_array(one).size for one in (*fed(case, inputs).values(), *outputs)):
        return "empty tensors"
    return next((why for why, names in EXCUSES.items() if re.search(names, case.name)), None)


def fed(case, inputs):
    graph = case.model.graph
    node = graph.node[0]
    held = [name for i, name in enumerate(node.input) if i in PARAMETERS.get(node.op_type, ())]
    pairs = zip(graph.input, inputs, strict=True)
    return {value.name: as_array(data) for value, data in pairs if value.name not in held}


def prepared(case, feed):
    """The model with every other input as a constant."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for opset in model.opset_import:  # older cases are of operators that had not changed by then
        opset.version = opset.version if opset.domain else max(opset.version, 9)
    graph = model.graph
    for value, data in zip(list(graph.input), case.data_sets[0][0], strict=True):
        if value.name not in feed:
            graph.input.remove(value)
            graph.initializer.append(
                numpy_helper.from_array(np.asarray(as_array(data)), value.name)
            )
    if not feed:
        feed["unused"] = np.float32(0)
        graph.input.append(helper.make_tensor_value_info("unused", TensorProto.FLOAT, []))
    return model.SerializeToString()


def outcome(engine, case, constant=False):
    """None if it passes, and the message if it is refused. A wrong answer raises."""
    inputs, outputs = case.data_sets[0]
    feed = {} if constant else fed(case, inputs)
    try:
        engine.models.put("case", prepared(case, feed))
        results = engine.infer("case", feed)
        engine.models.delete("case")  # or the next would be warmed with its inputs
    except GemmserveError as error:
        if error.code not in ("unsupported", "invalid"):
            raise
        return str(error)
    for result, wanted in zip(results.values(), map(as_array, outputs), strict=True):
        # The cases round at every turn in 16 bits, and we only at the end, if at all.
        rtol = 4 * HALVES.get(wanted.dtype.name, 0) or case.rtol
        wanted = wanted.astype(np.float32) if wanted.dtype.name == "bfloat16" else wanted
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), case.name
        if wanted.dtype.kind == "f":
            assert_allclose(result.data, wanted, rtol, case.atol, err_msg=case.name)
        else:
            assert_array_equal(result.data, wanted, case.name)
    return None


def main():
    with warnings.catch_warnings(action="ignore"):
        generated.collect_testcases()
    counts = Counter()
    with Engine() as engine:
        for case in plain_cases():
            refused = outcome(engine, case)
            counts[f"refused: {excuse(case) or case.name}" if refused else "passed"] += 1
    for label, count in counts.most_common():
        print(f"{count:5} {label}")


if __name__ == "__main__":
    main()
