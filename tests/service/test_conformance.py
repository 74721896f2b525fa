"""The published vectors, over HTTP, on every CPU path and OpenCL device."""

import pytest

from tests.conformance import assert_matches, quantization, vectors


def product_fields(case):
    attributes = case["attributes"]
    low, high = attributes.get("clamp") or (None, None)
    fields = {"bias": case["inputs"].get("bias"), "activation": {"min": low, "max": high}}
    if case["op"] == "conv":
        options = {key: value for key, value in attributes.items() if key != "clamp"}
        return "conv", {
            "input": case["inputs"]["x"],
            "weights": case["inputs"]["w"],
            **options,
            **fields,
        }
    return "gemm", {
        **case["inputs"],
        "alpha": attributes.get("alpha"),
        "beta": attributes.get("beta"),
        "transpose_a": bool(attributes.get("trans_a")),
        "transpose_b": bool(attributes.get("trans_b")),
        **fields,
    }


def request_for(case):
    if case["op"] == "concat":
        inputs = [case["inputs"][f"x{index}"] for index in range(len(case["inputs"]))]
        return "concat", {"inputs": inputs, **case["attributes"]}
    if case["op"] in ("quantize", "dequantize"):
        return "requantize", {"input": case["inputs"]["x"]}
    return product_fields(case)


@pytest.mark.parametrize("kind", ["gemm", "gemmlowp", "conv", "concat", "quantize", "dequantize"])
def test_vectors(each_server, kind):
    for name, case in vectors(kind).items():
        operator, fields = request_for(case)
        expected = case["expected"]["y"]
        raw = expected["dtype"] == "int32"
        fields["output"] = {"dtype": "int32"} if raw else quantization(expected)
        for rounding in case.get("exact_under") or [None]:
            body = fields | ({"rounding": rounding} if rounding else {})
            response = each_server.http.post(f"/{operator}", json=body)
            assert response.status_code == 200, (name, response.text)
            exact = expected["dtype"] != "float32" and case["rounding"] != "inexact"
            assert_matches(response.json()["output"], expected, case, exact, (name, rounding))


def test_qlstm_vectors(each_server):
    decided_by_tensors = ("cifg", "peephole", "projection", "layer_norm")
    for name, case in vectors("qlstm").items():
        scalars = {k: v for k, v in case["attributes"].items() if k not in decided_by_tensors}
        response = each_server.http.post("/qlstm", json=case["inputs"] | scalars)
        assert response.status_code == 200, (name, response.text)
        for result, expected in case["expected"].items():
            exact = "double_f32" in case["exact_under"]
            assert_matches(response.json()[result], expected, case, exact, (name, result))
