"""Every operator in every type that it lists, against LiteRT's reference kernels."""

import math
import platform

import numpy as np
import pytest

from gemmserve.engine.importers.tflite.operators import OPERATORS
from tests.engine.importers.tflite.cases import CASES
from tests.engine.importers.tflite.files import File, reference
from tests.kernels.cases.draw import SCALE

# LiteRT has kernels for only some types of the operators that move bytes.
MOVED = ("float32", "int8", "uint8", "int32")
# On Arm, the compiler fuses the products and sums of LiteRT's resizing.
EXACT_IN_FLOATS = {"ADD", "SUB", "MUL", "DIV", "SQRT", "DEQUANTIZE"}
EXACT_IN_FLOATS |= {"RESIZE_BILINEAR"} if platform.machine() == "x86_64" else set()


def types_of(kind):
    return MOVED if len(types := OPERATORS[kind].types) > len(MOVED) else types


def assert_as_litert(engine, file):
    interpreter = reference(data := file.save())
    for index, values in file.feed.items():
        interpreter.set_tensor(index, values)
    interpreter.invoke()
    engine.models.put("tflite", data)
    results = engine.infer("tflite", file.inputs())
    for node in file.operators:
        for index in set(node[2]) & set(file.outputs):
            got, expected = results[f"t{index}"], interpreter.get_tensor(index)
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), node
            if expected.dtype.kind == "f" and node[0] not in EXACT_IN_FLOATS:
                tolerance = 2e-6 * max(abs(expected).max(), 10)
                np.testing.assert_allclose(got.data, expected, 1e-5, tolerance, err_msg=str(node))
            else:
                np.testing.assert_array_equal(got.data, expected, err_msg=str(node))
            scale, zero_point = interpreter._get_tensor_details(index, 0)["quantization"]
            assert (got.scale or 0, got.zero_point) == (scale, zero_point), node


@pytest.mark.parametrize("kind", OPERATORS)
@pytest.mark.parametrize("seed", range(math.ceil(SCALE)))
def test_equals_litert(engine, kind, seed):
    file = File([seed, *kind.encode()])
    for dtype in types_of(kind):
        if (kind, dtype) == ("RESIZE_BILINEAR", "uint8") and kind not in EXACT_IN_FLOATS:
            continue
        for _ in range(3 if OPERATORS[kind].options and dtype != "int32" else 1):
            CASES[kind](file, kind, dtype)
    assert_as_litert(engine, file)
