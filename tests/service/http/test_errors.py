"""Bad requests: each gets its status, field and cure, from its route and /validate alike."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from gemmserve import GemmserveError, Tensor


def u8(data, **more):
    return {"dtype": "uint8", "data": data, **more}


def ones(*shape, **more):
    return {"shape": shape, "data": [1] * math.prod(shape), **more}


SQUARE_BY_ROWS = {"dtype": "int8", "data": [[1, 2], [3, 4]], "scale": [0.1, 0.2], "axis": 0}
FLOATS = {"a": [[1, 2]], "b": [[3], [4]]}
BYTES = {"a": u8([[1, 2]], scale=0.5), "b": u8([[3, 4], [5, 6]], scale=0.5)}
PER_CHANNEL = u8([[3, 4], [5, 6]], scale=[100, 1], axis=1)
INT8 = {"dtype": "int8", "scale": 0.1}
IMAGE = {"input": ones(1, 3, 5, 5), "weights": ones(4, 3, 3, 3)}

GEMM = [
    ({"a": [[1, 2]]}, "b", "is missing"),
    (FLOATS | {"b": [[1, 2], [3, 4], [5, 6]]}, "b", "set transpose_b"),
    (FLOATS | {"b": [[3, 4]]}, "b", "1 row;"),
    (FLOATS | {"transpose_b": True}, "b", "drop transpose_b?"),
    (FLOATS | {"transposeb": True}, "transposeb", "did you mean transpose_b?"),
    (FLOATS | {"transpose_b": "yes"}, "transpose_b", "true or false"),
    (FLOATS | {"alpha": True}, "alpha", "number"),
    (FLOATS | {"alpha": "2"}, "alpha", "number"),
    (FLOATS | {"alpha": 1e300}, "alpha", "finite"),
    (FLOATS | {"b": [3, 4]}, "b", "[K, 1]"),
    (FLOATS | {"a": [[1, 2], [3]]}, "a", "ragged"),
    (FLOATS | {"a": [[1, 2], [3], [4, 5, 6]]}, "a", "ragged"),
    (FLOATS | {"a": [[1, [2]]]}, "a", "ragged"),
    (FLOATS | {"a": [[1, "two"]]}, "a", "numbers only"),
    (FLOATS | {"a": [[1, None]]}, "a", "numbers only"),
    (FLOATS | {"a": [[]]}, "a", "empty"),
    (FLOATS | {"a": [[1e39, 1]]}, "a", "too large for float32"),
    (FLOATS | {"a": [[[[[[[[[1]]]]]]]]]}, "a", "at most 8"),
    (FLOATS | {"a": True}, "a", "must be a tensor"),
    (FLOATS | {"a": {"shape": [2, 2], "data": [1, 2, 3]}}, "a.shape", "[3]"),
    (FLOATS | {"a": {"data": [[1, 2]], "scale": 0.1}}, "a.scale", "state an integer dtype"),
    (FLOATS | {"a": {"data": [[1, 2]], "dtype": "int4"}}, "a.dtype", "use float32, uint8"),
    (FLOATS | {"a": {"data": [[1, 2]], "dtype": "int64"}}, "a.dtype", "convert it to float32"),
    (FLOATS | {"a": u8([[1, 2]])}, "b.dtype", "both floats or both 8-bit"),
    (FLOATS | {"b": "no name"}, "b", "not a valid name"),
    (FLOATS | {"b": SQUARE_BY_ROWS}, "b.axis", "set transpose_b"),
    (FLOATS | {"c": [1, 2, 3]}, "c", "broadcast"),
    (FLOATS | {"bias": [1, 2]}, "bias", "must be [1]"),
    (FLOATS | {"a": ones(2, 1, 2), "b": ones(3, 2, 1)}, "b", "batch axes"),
    (FLOATS | {"device": "metal"}, "device", "use one of auto, cpu"),
    (FLOATS | {"device": "GPU"}, "device", "did you mean opencl?"),
    (FLOATS | {"a": u8([[1, 2]], offset=-3)}, "a.offset", "did you mean zero_point?"),
    (FLOATS | {"device": "opencl"}, "device", "--devices"),
    (FLOATS | {"rounding": "up"}, "rounding", "double_f32"),
    (FLOATS | {"activation": "rleu"}, "activation", "did you mean relu?"),
    (FLOATS | {"activation": "leaky_relu"}, "activation", "slope"),
    (FLOATS | {"activation": {"min": 2, "max": 1}}, "activation.min", "above"),
    (FLOATS | {"activation": {"maximum": 1}}, "activation.maximum", "did you mean max?"),
    (FLOATS | {"top_k": 0}, "top_k", "greater than or equal to 1"),
    (BYTES | {"a": u8([[1, 256]])}, "a.data", "0 to 255"),
    (BYTES | {"a": u8([[1, 1.5]])}, "a.data", "not whole"),
    (BYTES | {"a": u8([[1, 2]], zero_point=-128)}, "a.zero_point", "negate"),
    (BYTES | {"a": u8([[1, 2]], zeropoint=1)}, "a.zeropoint", "did you mean zero_point?"),
    (BYTES | {"a": u8([[1, 2]], scale="0.5")}, "a.scale", "without quotes"),
    (BYTES | {"a": u8([[1, 2]], scale=0)}, "a.scale", "positive"),
    (BYTES | {"a": u8([[1, 2]], scale="NaN")}, "a.scale", "finite"),
    (BYTES | {"a": u8([[1, 2]], scale=math.nan)}, "a.scale", "finite"),
    (FLOATS | {"alpha": math.inf}, "alpha", "finite"),
    (BYTES | {"b": PER_CHANNEL, "top_k": 1}, "top_k", "own scale"),
    ({"a": u8([[1, 2]]), "b": PER_CHANNEL, "top_k": 1}, "top_k", "own scale"),
    ({"a": PER_CHANNEL | {"axis": 0}, "b": PER_CHANNEL, "top_k": 1}, "top_k", "own scale"),
    (BYTES | {"a": u8([[1, 2]], scale=[1, 2], axis=1)}, "a.axis", "only along its rows"),
    (BYTES | {"a": u8([[1, 2]], dtype="QSYMM8", zero_point=1)}, "a.zero_point", "must be 0"),
    (BYTES | {"b": u8([[3, 4], [5, 6]], scale=[1, 2])}, "b.axis", "is missing"),
    (BYTES | {"b": u8([[3, 4], [5, 6]], scale=[1, 2], axis=0)}, "b.axis", "must be 1"),
    (BYTES | {"b": u8([[3, 4], [5, 6]], scale=[1, 2, 3], axis=1)}, "b.scale", "3 entries"),
    (BYTES | {"b": u8([[3], [5]]), "output": INT8}, "b.scale", "is missing"),
    (BYTES | {"output": {"dtype": "int8"}}, "output.scale", "is missing"),
    (BYTES | {"output": {"scale": 0.1}}, "output.dtype", "is missing"),
    (BYTES | {"output": INT8 | {"scale": 1e-12}}, "output.scale", "2^30"),
    (BYTES | {"output": INT8 | {"zero_point": 128}}, "output.zero_point", "-128 to 127"),
    (BYTES | {"output": INT8 | {"scael": 1}}, "output.scael", "did you mean scale?"),
    (BYTES | {"output": INT8, "activation": "tanh"}, "activation_input", "is missing"),
    (BYTES | {"output": "float32", "bias": [1, 1]}, "bias", "dtype"),
    (BYTES | {"bias": {"dtype": "f32", "data": [1, 1]}}, "bias.dtype", "int32"),
    (BYTES | {"bias": {"dtype": "i32", "data": [1, 1], "scale": 0.3}}, "bias.scale", "product"),
    (BYTES | {"bias": [2**31, 0]}, "bias", "outside int32"),
    (BYTES | {"alpha": 2}, "alpha", "float32 operands"),
    (BYTES | {"activation": "sigmoid"}, "activation", "needs an output"),
]
CONV = [
    (
        IMAGE | {"input": ones(1, 5, 5, 3), "weights": ones(4, 3, 3, 3)},
        "weights",
        "set layout to NHWC and weights_layout to OHWI (as in LiteRT) or OIHW (as in PyTorch) or "
        "HWIO (as in Keras)?",
    ),
    (
        {"input": ones(1, 9, 9, 3), "weights": ones(3, 3, 3, 8), "layout": "NHWC"},
        "weights",
        "set weights_layout to OIHW (as in PyTorch) or HWIO (as in Keras)?",
    ),
    (
        {"input": ones(1, 8, 5, 2), "weights": ones(6, 2, 1, 1)},
        "weights",
        "set layout to NHWC and weights_layout to OIHW (as in PyTorch), or groups to 4?",
    ),
    (
        IMAGE | {"weights": ones(4, 2, 2, 3)},
        "weights",
        "set weights_layout to OHWI (as in LiteRT)?",
    ),
    (IMAGE | {"weights": ones(3, 1, 2, 2)}, "weights", "set groups to 3?"),
    (IMAGE | {"input": ones(3, 5, 5)}, "input", "add a batch axis"),
    (IMAGE | {"dilations": 3}, "input", "the window spans 7"),
    (IMAGE | {"strides": 0}, "strides", "from 1"),
    (IMAGE | {"pads": [1, 2, 3]}, "pads", "[top, left, bottom, right]"),
    (IMAGE | {"padding": 1}, "padding", "pads"),
    (IMAGE | {"layout": "CHW"}, "layout", "NHWC"),
    (IMAGE | {"groups": 3, "weights": ones(4, 1, 3, 3)}, "groups", "must divide"),
    (IMAGE | {"weights": ones(4, 3, 3, 3, dtype="int8")}, "input.dtype", "quantize it first"),
    (
        {
            "input": ones(1, 3, 5, 5, dtype="u8"),
            "weights": ones(4, 3, 1, 1, dtype="i8", scale=[1, 2, 3], axis=1),
        },
        "weights.axis",
        "must be 0",
    ),
]
CONCAT = [
    ({"inputs": []}, "inputs", "from 1 to"),
    ({"inputs": [[1], [2]]}, "axis", "is missing"),
    ({"inputs": [[1], [[2]]], "axis": 0}, "inputs.1", "dimensions"),
    ({"inputs": [ones(1, 1, 3, 3), ones(1, 1, 1, 1)]}, "border", "acl"),
    ({"inputs": [ones(1, 1, 3, 3), ones(1, 1, 2, 3)], "border": "acl"}, "inputs.1", "even"),
    ({"inputs": [ones(2, 1, 3, 3), ones(1, 1, 3, 3)], "border": "acl"}, "inputs.1", "axis 0"),
    ({"inputs": [u8([1], scale=1), u8([1])], "axis": 0}, "inputs.1.scale", "is missing"),
    ({"inputs": [u8([1]), u8([1], scale=1)], "axis": 0}, "inputs.0.scale", "is missing"),
]
REDUCE = [
    ({"input": [[1]], "axis": 0}, "input.dtype", "uint8 or int8"),
    ({"input": u8([[1]]), "axis": 2}, "axis", "out of range"),
    ({"input": u8([1, 2]), "axis": 0, "multiplier": 2**23}, "multiplier", "overflow"),
]
REQUANTIZE = [
    ({"input": u8([1], scale=1)}, "output", "is missing"),
    ({"input": u8([1]), "output": INT8}, "input.scale", "is missing"),
]
CASES = {"gemm": GEMM, "conv": CONV, "concat": CONCAT, "reduce": REDUCE, "requantize": REQUANTIZE}


@pytest.mark.parametrize(
    ("operator", "fields", "field", "words"),
    [(operator, *case) for operator, cases in CASES.items() for case in cases],
)
def test_invalid_fields(server, operator, fields, field, words):
    body = json.dumps(fields)
    response = server.http.post(f"/{operator}", content=body)
    error = response.json()
    assert (response.status_code, error["field"]) == (422, field), error
    assert words in error["error"]
    assert len(response.content) < 300
    assert server.http.post(f"/{operator}/validate", content=body).json() == error


def test_engine_and_client_raise_alike(api):
    with pytest.raises(GemmserveError, match="did you mean transpose_b") as caught:
        api.gemm([[1]], [[1]], transposeb=True)
    assert (caught.value.code, caught.value.field) == ("unknown_field", "transposeb")
    with pytest.raises(GemmserveError, match="no stored weights named absent") as caught:
        api.gemm([[1]], "absent")
    assert (caught.value.code, caught.value.field) == ("not_found", "b")
    with pytest.raises(GemmserveError, match="cannot be quantized") as caught:
        api.requantize([math.nan], output=INT8)
    assert caught.value.field == "input"
    with pytest.raises(GemmserveError) as caught:
        api.gemm([[1]], [[1]], activation={"min": math.nan})
    assert caught.value.field == "activation.min"


def test_slips_that_only_python_allows(api, tmp_path):
    group = {"cell_clip": Tensor([1])}
    for slip, cure in (
        (lambda: api.weights.put("w", tmp_path / "w.npy"), "load the file first"),
        (lambda: api.weights.put("w", SimpleNamespace(state_dict=dict)), "module's state_dict"),
        (lambda: api.models.put("m", tmp_path / "m.onnx"), "there is no file .*m.onnx"),
        (lambda: api.infer("m", np.ones(3)), 'such as {"x": tensor}'),
        (lambda: api.qlstm([[1]], weights=group), "stored? (a )?group"),
    ):
        with pytest.raises(GemmserveError, match=cure):
            slip()


def test_engine_and_client_accept_alike(api):
    unbounded = {"min": -math.inf, "max": math.inf}
    assert api.gemm([[2]], [[-3]], activation=unbounded).data == -6
    for dtype in (np.float32, np.dtype("float32")):
        assert api.gemm([[2]], [[-3]], output=dtype).data == -6


@pytest.mark.parametrize("route", ["/gemm", "/gemm/validate", "/models/any/infer"])
def test_fields_in_the_url_are_not_passed_over(server, route):
    response = server.http.post(f"{route}?transpose_b=true&alpha=2", json=FLOATS)
    assert (response.status_code, response.json()["field"]) == (422, "transpose_b")


def test_a_description_validates_but_does_not_run(server):
    fields = {"a": {"shape": [5, 2]}, "b": [[3], [4]]}
    described = server.http.post("/gemm/validate", json=fields).json()
    assert described == {"output": {"dtype": "float32", "shape": [5, 1]}}
    assert server.http.post("/gemm", json=fields).json()["field"] == "a.data"


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": b""}, 400, "it is empty"),
        ({"content": b'{"a": [[1]], '}, 400, "not valid JSON"),
        ({"content": b'{"a": 1e999}'}, 400, "not valid JSON"),
        ({"content": b'{"a": "\xff"}'}, 400, "UTF-8"),
        ({"content": b"[" * 5000}, 400, "not valid JSON"),
        ({"content": '{"a": [[1]]}'.encode("utf-16")}, 400, "save it as UTF-8"),
        ({"content": b"\x93NUMPY\x01"}, 400, "curl -F"),
        ({"content": b"request.json"}, 400, "put @ before it"),
        ({"content": b"a=@a.npy&b=@b.npy"}, 400, "with -F, not -d"),
        ({"content": b"[1]"}, 422, "object"),
        ({"content": b'{"a": [[1]], "a": [[2]]}'}, 422, "twice"),
        ({"content": b'{"pads": ' + b"[" * 99 + b"]" * 99 + b"}"}, 422, "too deeply"),
        ({"json": FLOATS, "headers": {"content-type": "text/csv"}}, 415, "application/json"),
        ({"json": FLOATS, "headers": {"content-encoding": "br"}}, 415, "compressed"),
        ({"json": FLOATS, "headers": {"accept": "text/csv"}}, 406, "application/x-npy"),
        ({"json": FLOATS, "headers": {"gemmserve-deadline": "soon"}}, 422, "seconds"),
        ({"json": FLOATS | {"x" * 10**6: 1}}, 422, "not a known field"),
    ],
)
def test_bad_bodies(server, request_, status, words):
    response = server.http.post("/gemm", **request_)
    assert response.status_code == status
    assert words in response.json()["error"]
    assert len(response.content) < 600


def test_unknown_routes_get_our_errors(server):
    assert "did you mean /gemm?" in server.http.post("/gem").json()["error"]
    assert "drop the final /" in server.http.post("/gemm/", json=FLOATS).json()["error"]
    assert "PUT /models" in server.http.post("/v2/repository/models/m/load").json()["error"]
    assert "inputs.NAME" in server.http.post("/models/m/infer", json={"image": [[1]]}).text
    assert "goes to /models" in server.http.put("/weights/w", content=b"\x08\x09\x12").text
    assert "goes to /models" in server.http.put("/weights/w", content=b"\x08" * 5_000_000).text
    assert "goes to /models" not in server.http.put("/weights/w", content=b"[[1,").text
    assert "use POST" in server.http.get("/gemm").json()["error"]
    assert "/docs" in server.http.get("/").text
    assert "safetensors or as .npy" in server.http.put("/weights/w", content=b"PK\3\4").text
    assert "curl -T" in server.http.post("/weights/w", json=[[1]]).json()["error"]
    assert "-F a=@a.npy" in server.http.post("/gemm", json=FLOATS | {"a": "a.npy"}).json()["error"]
    response = server.http.get("/gemm")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert server.http.post("/weights/w").headers["allow"] == "DELETE, GET, PATCH, PUT"
    assert response.json()["code"] == "method_not_allowed"
