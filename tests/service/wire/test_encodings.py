"""The same request in every encoding, written and read by other people's libraries."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from gemmserve import Tensor
from gemmserve.service.wire.npy import decode as decode_npy

SAFETENSORS = {"content-type": "application/x-safetensors"}
RNG = np.random.default_rng(0)
A, B = RNG.integers(0, 256, (5, 12), np.uint8), RNG.integers(-128, 128, (12, 10), np.int8)
SCALES = np.linspace(0.01, 0.02, 10, dtype=np.float32)
OUTPUT = {"dtype": "uint8", "scale": 0.1, "zero_point": 128}
QUANTIZATION = {"a": {"scale": 0.02, "zero_point": 128}, "b": {"scale": SCALES.tolist(), "axis": 1}}


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def load_safetensors(content):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return safetensors.numpy.load(content), json.loads(header["__metadata__"]["response"])


def save_safetensors(arrays, **request):
    return safetensors.numpy.save(arrays, {"request": json.dumps(request)})


@pytest.fixture(scope="module")
def expected(engine):
    return engine.gemm(Tensor(A, 0.02, 128), Tensor(B, SCALES, axis=1), output=OUTPUT).data


def as_json():
    data = {"a": {"dtype": "uint8", "data": A.tolist()}, "b": {"dtype": "int8", "data": B.tolist()}}
    return {"json": {**{key: data[key] | QUANTIZATION[key] for key in data}, "output": OUTPUT}}


def as_form():
    text = {"a.scale": "0.02", "a.zero_point": "128", "b.axis": "1", "output": json.dumps(OUTPUT)}
    return {"files": {"a": npy(A), "b": npy(B), "b.scale": npy(SCALES)}, "data": text}


def as_safetensors():
    body = save_safetensors({"a": A, "b": B}, **QUANTIZATION, output=OUTPUT)
    return {"content": body, "headers": SAFETENSORS}


def read_answer(response):
    assert response.status_code == 200, response.text
    kind = response.headers["content-type"].removeprefix("application/")
    if kind == "json":
        result = response.json()["output"]
        return kind, np.array(result["data"], result["dtype"]), result
    if kind == "x-npy":
        return (
            kind,
            np.load(io.BytesIO(response.content)),
            json.loads(response.headers["gemmserve-output"]),
        )
    arrays, stated = load_safetensors(response.content)
    return kind, arrays["output"], stated["output"]


@pytest.mark.parametrize("accept", [None, "json", "x-npy", "x-safetensors"])
@pytest.mark.parametrize(
    ("encode", "usual"), [(as_json, "json"), (as_form, "x-npy"), (as_safetensors, "x-safetensors")]
)
def test_every_request_with_every_answer(server, expected, encode, usual, accept):
    request = encode()
    if accept:
        request["headers"] = {**request.get("headers", {}), "accept": f"application/{accept}"}
    response = server.http.post("/gemm", **request)
    kind, data, stated = read_answer(response)
    assert kind == (accept or usual)
    assert_array_equal(data, expected, strict=True)
    assert (stated["scale"], stated["zero_point"]) == (0.1, 128)
    assert response.headers["gemmserve-device"] == "cpu"
    assert response.headers["gemmserve-kernel"].startswith("gemm")
    stages = [stage.split(";")[0] for stage in response.headers["server-timing"].split(", ")]
    assert stages == ["decode", "queue", "prepare", "transfer", "run", "encode"]
    assert server.http.post("/gemm/validate", **encode()).json()["output"]["shape"] == [5, 10]


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("text/html,application/xml;q=0.9,*/*;q=0.8", "json"),
        ("application/json;q=0.5, application/x-npy", "x-npy"),
        ("*/*, Application/X-Safetensors", "x-safetensors"),
    ],
)
def test_accept_is_weighed(server, accept, kind):
    assert (
        read_answer(server.http.post("/gemm", **as_json(), headers={"accept": accept}))[0] == kind
    )


@pytest.mark.parametrize(
    "body",
    [
        b'{"a": [[1, 2]], "b": [[3], [4]]}',
        b'\xef\xbb\xbf{"a": [[1, 2]],\r\n "b": [[3.0], [4e0]]}\r\n',
        b'{"A": {"DType": "FP32", "Shape": [1, 2], "Data": [1, 2]}, "B": [[3], [4]], "bias": null}',
        b'{"a": {"dtype": "float64", "data": [[1, 2]]}, "b": [[3], [4]], "device": "CPU"}',
    ],
)
def test_json_as_people_write_it(server, body):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    answer = server.http.post("/gemm", content=body, headers=headers)
    assert answer.json() == {"output": {"dtype": "float32", "shape": [1, 1], "data": [[11.0]]}}


def test_large_floats_as_javascript_writes_them(server):
    row = "100000000000000000000, -20000000000000000000, 0.50000000000000000000001"
    answer = server.http.post("/gemm", content=f'{{"a": [[1]], "b": [[{row}]]}}')
    assert answer.json()["output"]["data"] == [[1e20, -2e19, 0.5]]


@pytest.mark.parametrize("text", ["inf", "Infinity", "+INF"])
def test_an_infinite_bound_in_a_form(server, text):
    form = {"files": {"a": npy([[2.0]])}, "data": {"b": "[[3]]", "activation.max": text}}
    assert np.load(io.BytesIO(server.http.post("/gemm", **form).content)) == 6


def test_a_result_is_a_valid_input(server):
    result = server.http.post("/gemm", **as_json()).json()["output"]
    assert (
        server.http.post("/concat", json={"inputs": [result], "axis": 0}).json()["output"] == result
    )


@pytest.mark.parametrize("special", ['"NaN", "Infinity", "-Infinity"', "NaN, Infinity, -Infinity"])
def test_non_finite_floats_are_strings(server, special):
    body = f'{{"a": [[10]], "b": [[{special}, 3e38, 0.1]]}}'
    data = server.http.post("/gemm", content=body).json()["output"]["data"]
    assert data == [["NaN", "Infinity", "-Infinity", "Infinity", 1.0]]


def form(server, operator="gemm", data=None, **files):
    response = server.http.post(f"/{operator}", files=files, data=data)
    return np.load(io.BytesIO(response.content)) if response.is_success else response


@pytest.mark.parametrize(
    "save",
    [
        lambda x: npy(np.asfortranarray(x)),
        lambda x: npy(x.astype(">f4")),
        lambda x: npy(np.asfortranarray(x.astype(">f8"))),
        lambda x: npy(x.astype(np.float16)),
        lambda x: npy(x, (2, 0)),
        lambda x: npy(x, (3, 0)),
    ],
)
def test_npy_as_people_save_it(server, save):
    a, b = A.astype(np.float32), B.astype(np.float32)
    assert_array_equal(form(server, a=save(a), b=save(b)), a @ b, strict=True)


def test_form_fields_as_people_type_them(server):
    server.client.weights.put("123", np.ones((1, 1, 2, 2), np.float32))
    fields = {"weights": "123", "Strides": "2,1", "pads": "Valid", "bias": "[0.5]"}
    got = form(server, "conv", fields, input=npy(np.ones((1, 1, 4, 3))))
    assert_array_equal(got, np.full((1, 1, 2, 2), 4.5))
    fields = {"transpose_b": "True", "alpha": ".5", "a.dtype": "float32"}
    assert form(server, data=fields, a=npy([[2, 4]]), b=npy([[1.0, 1.0]])) == 3


def test_lists_and_several_results_in_forms(server):
    parts = {f"inputs.{index}": npy(np.float32([index])) for index in range(12)}
    assert form(server, "concat", {"axis": "0"}, **parts).tolist() == list(range(12))
    archive = form(server, data={"top_k": "1"}, a=npy([[1.0]]), b=npy([[1.0, 7.0, 2.0]]))
    assert (archive["output"], archive["indices"]) == (7, 1)


def test_a_long_list_of_scales_is_kept_out_of_the_header(server):
    fields = {"a.scale": "1", "b.axis": "1"}
    files = {"a": npy(A), "b": npy(np.tile(B, 100)), "b.scale": npy(np.tile(SCALES, 100))}
    header = server.http.post("/gemm", data=fields, files=files).headers["gemmserve-output"]
    assert "safetensors" in json.loads(header)["omitted"]


def npy_header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


@pytest.mark.parametrize(
    ("file", "status"),
    [
        (npy(A)[:-1], 400),
        (npy(A) + b"\0", 400),
        (npy(A)[:20], 400),
        (b"1,2\n3,4\n", 400),
        (b"PK\x03\x04 an archive", 400),
        (
            npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': (10000000000, 9999999)}"),
            400,
        ),
        (npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': (-1, -1)}"), 422),
        (npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': ("), 400),
        (npy(np.array([None])), 422),
        (npy(np.zeros((1, 1), complex)), 422),
        (npy(np.zeros((0, 12))), 422),
        (npy(np.int64([[2**40]])), 422),
    ],
    ids=range(12),
)
def test_bad_npy_files(server, file, status):
    response = form(server, a=("a.npy", file), b=npy(B))
    assert (response.status_code, response.json()["field"].split(".")[0]) == (status, "a")


def test_bad_forms(server):
    headers = {"content-type": "multipart/form-data; boundary=x"}
    for body in (b"", b"--x\r\n", b"--x\r\n\r\n1\r\n--x--\r\n", b"junk"):
        assert server.http.post("/gemm", content=body, headers=headers).status_code == 400
    twice = server.http.post("/gemm", files=[("a", npy(A)), ("a", npy(A))])
    assert twice.json()["error"] == "a is given twice"
    assert form(server, "concat", **{"inputs.1": npy(A)}).json()["field"] == "inputs.0"
    assert form(server, data={"a.scale": "0,5"}, a=npy(A)).json()["field"] == "a.scale"


def test_a_repeated_safetensors_header_still_reads_new_data_and_new_weights(server):
    for weight, value in [(1, 1), (1, 2), (5, 2), (5, 3)]:
        server.client.weights.put("repeated", [[weight]])
        body = save_safetensors({"a": np.float32([[value]])}, b="repeated")
        for _ in range(2):
            response = server.http.post("/gemm", content=body, headers=SAFETENSORS)
            assert load_safetensors(response.content)[0]["output"] == weight * value
    assert server.http.post("/gemm", content=body[:-1], headers=SAFETENSORS).status_code == 400
    server.client.weights.delete("repeated")
    assert server.http.post("/gemm", content=body, headers=SAFETENSORS).status_code == 404


def test_scales_sent_as_tensors_are_never_remembered(server):
    for scale in (1, 2):
        arrays = {"input": np.int8([3]), "input.scale": np.array(scale, np.float32)}
        body = save_safetensors(arrays, output={"dtype": "float32"})
        response = server.http.post("/requantize", content=body, headers=SAFETENSORS)
        assert load_safetensors(response.content)[0]["output"] == 3 * scale


def raw_safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_bfloat16_and_unaligned_tensors(server):
    header = {
        "a": {"dtype": "BF16", "shape": [1, 1], "data_offsets": [0, 2]},
        "b": {"dtype": "F32", "shape": [1, 1], "data_offsets": [2, 6]},
    }
    body = raw_safetensors(header, np.float32(1.5).tobytes()[2:] + np.float32(4).tobytes())
    for _ in range(2):
        response = server.http.post("/gemm", content=body, headers=SAFETENSORS)
        assert load_safetensors(response.content)[0]["output"] == 6


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff" * 16,
        raw_safetensors([]),
        raw_safetensors({"a": 1}),
        raw_safetensors({"__metadata__": {"request": 1}}),
        raw_safetensors({"__metadata__": {"request": "{"}}),
        raw_safetensors({"a": {"dtype": "BOOL", "shape": [2], "data_offsets": [0, 1]}}, b"1"),
        raw_safetensors({"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 1]}}, b"1"),
        raw_safetensors({"a": {"dtype": "U8", "shape": [1], "data_offsets": [-1, 0]}}, b"1"),
        raw_safetensors({"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}, b"12"),
    ],
    ids=range(10),
)
def test_bad_safetensors(server, body):
    response = server.http.post("/gemm", content=body, headers=SAFETENSORS)
    assert (response.status_code, response.json()["code"]) == (400, "unreadable")


def test_large_bodies_and_answers(server):
    a = np.random.default_rng(1).integers(-9, 9, (700, 900)).astype(np.float32)
    assert_array_equal(server.client.concat([a, a], axis=0).data, np.concatenate([a, a]))
    answer = server.http.post("/concat", json={"inputs": [a.tolist()], "axis": 0})
    assert_array_equal(answer.json()["output"]["data"], a)
    chunks = (bytes([byte]) for byte in b'{"a": [[2]], "b": [[3]]}')
    assert server.http.post("/gemm", content=chunks).json()["output"]["data"] == [[6]]


def test_whole_numbers_may_have_a_point(server):
    b = {"dtype": "int8", "shape": [1, 2], "data": [3, 4], "zero_point": [1, 0], "axis": 1}
    fields = {"input": {**b, "shape": [1, 2, 1, 1]}, "axis": 1, "multiplier": 2}
    pointed = json.loads(json.dumps(fields), parse_int=float)
    assert server.http.post("/reduce", json=pointed).json()["output"]["data"] == [[[14]]]
    assert server.http.post("/reduce", json=pointed | {"axis": 1.5}).json()["field"] == "axis"


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{"a": [[NaN]],\n "b": [[1] [2]]}', "line 2, column 12"),
        ('\ufeff{\r\n// weights\r\n"a": 1}', "line 2, column 1"),
        ("```json\n{}\n```", "line 1, column 1"),
    ],
)
def test_a_mistake_in_json_is_located(server, text, place):
    assert server.http.post("/gemm", content=text).json()["error"].endswith(place)


@pytest.mark.parametrize(
    "header",
    [
        b"{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }",  # Python 2
        b'{"shape":(1,2),"fortran_order":True,"descr":"<i2"}',
    ],
)
def test_npy_headers_of_other_writers_are_read_without_a_warning(header):
    file = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + b"\3\0\4\0"
    assert decode_npy(file, "a").tolist() == [[3, 4]]
