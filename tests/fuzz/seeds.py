"""Valid requests in every encoding, from which the fuzzers start."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gemmserve import Tensor
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.importers.sources import model_pieces
from gemmserve.engine.importers.tflite.operators import OPERATORS as TFLITE_OPERATORS
from gemmserve.engine.ops import OPERATORS
from gemmserve.service.wire import media, npy, safetensors
from tests.engine.importers.tflite.cases import CASES
from tests.engine.importers.tflite.files import File
from tests.fuzz.models import MODELS
from tests.fuzz.subject import Request
from tests.text_models import text_model

BOUNDARY = b"--frontier"
_FORM = {"content-type": f"{media.MULTIPART}; boundary=frontier"}
_BINARY = {"content-type": media.SAFETENSORS}
_RNG = np.random.default_rng(0)


def _tensor(dtype, *shape, **quantization):
    data = _RNG.integers(0, 100, shape).ravel().tolist()
    return {"dtype": dtype, "shape": list(shape), "data": data, **quantization}


def _npy(array):
    return b"".join(npy.encode(array))


def _weights(**tensors):
    return b"".join(safetensors.encode_weights(tensors))


def _form(parts):
    head = BOUNDARY + b'\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + content + b"\r\n" for name, content in parts.items())
    return body + BOUNDARY + b"--\r\n"


def _text_model(**options):
    with TemporaryDirectory() as name:
        folder = text_model(Path(name), **options)
        return b"".join(model_pieces(folder, ImportOptions("float32")))


_GROUP = _weights(
    w=Tensor(np.int8([[1, 2], [3, 4]]), [0.5, 0.25], axis=1),
    f=Tensor(_RNG.integers(-128, 128, (4, 4, 3, 3), np.int8), 0.01),
    b=Tensor(np.int32([5, 6])),
)
UPLOADS = [
    Request("PUT /weights/g", {}, _GROUP),
    Request("PUT /models/dense", {}, MODELS["dense"]),
    Request("PUT /models/pools", {}, MODELS["pools"]),
    Request("PUT /models/a", _BINARY, _text_model(prompts={"x": "query: "})),
    Request("PUT /models/b", _BINARY, _text_model(labels=["relevant"])),
]

_OUTPUT = {"dtype": "uint8", "scale": 0.5, "zero_point": 3}
_LSTM = next(iter(OPERATORS["qlstm"].examples.values()))
_PEEPHOLES = ("input", "forget", "output")
_GATES = (*_PEEPHOLES, "cell")
FIELDS = [
    *((name, fields) for name, one in OPERATORS.items() for fields in one.examples.values()),
    ("gemm", {"a": _tensor("uint8", 2, 3, 2, scale=1), "b": "g/w", "bias": "g/b"}),
    ("gemm", {"a": [[1, "NaN"]], "b": [[[1], [2]]], "c": [3], "beta": 2, "activation": "tanh"}),
    (
        "gemm",
        {
            "a": _tensor("int8", 4, 2, 3, scale=0.5),
            "b": _tensor("uint8", 3, 5, scale=0.25, zero_point=9),
            "output": _OUTPUT,
            "top_k": 2,
        },
    ),
    ("gemm", {"a": _tensor("float32", 2, 3), "b": _tensor("float32", 4, 3, 5), "alpha": 2}),
    ("requantize", {"input": _tensor("int16", 2, 3, 4, scale=[1, 2], axis=0), "output": _OUTPUT}),
    (
        "conv",
        {
            "input": _tensor("int8", 1, 2, 4, 4, scale=0.5),
            "weights": _tensor("uint8", 5, 2, 3, 3, scale=0.25, zero_point=9),
            "output": {"dtype": "float32"},
        },
    ),
    (
        "conv",
        {
            "input": _tensor("uint8", 1, 4, 5, 5, scale=0.1, zero_point=7),
            "weights": "g/f",
            "strides": [1, 2],
            "dilations": 1,
            "pads": [1, 0, 2, 1],
            "activation": {"leaky_relu": 0.1},
            "activation_input": {"scale": 0.25, "zero_point": 100},
            "rounding": "single",
            "output": _OUTPUT,
        },
    ),
    (
        "conv",
        {
            "input": _tensor("float32", 2, 4, 4, 3),
            "weights": _tensor("float32", 3, 3, 3, 1),
            "layout": "NHWC",
            "groups": 3,
            "pads": "same",
            "activation": {"min": 0, "max": 50},
        },
    ),
    (
        "qlstm",
        _LSTM
        | {f"{gate}_layer_norm_weights": _tensor("int16", 1, scale=0.001) for gate in _GATES}
        | {f"{gate}_intermediate_scale": 0.001 for gate in _GATES}
        | {f"cell_to_{gate}_weights": _tensor("int16", 1, scale=0.001) for gate in _PEEPHOLES}
        | {"projection_weights": _tensor("int8", 1, 1, scale=0.01), "hidden_state_scale": 0.01}
        | {"cell_clip": 2, "projection_clip": 0.5},
    ),
]


def _json():
    for name, fields in FIELDS:
        text = json.dumps(fields).encode()
        yield Request(f"POST /{name}", {}, text)
        described = json.loads(text, object_hook=_without_data)
        yield Request(f"POST /{name}/validate", {}, json.dumps(described).encode())
    yield Request("POST /models/dense/infer", {}, b'{"inputs":{"x":[[1,2,3,4]]},"outputs":["b"]}')
    yield Request("PUT /weights/x", {}, json.dumps(_tensor("int8", 2, 9, scale=0.5)).encode())
    yield Request("PUT /weights/x?quantize=int8&axis=0", {}, b"[[1, 2], [3, 4]]")


def _without_data(fields):
    if "data" not in fields:
        return fields
    return {"shape": np.shape(fields.pop("data")), **fields}


def _multipart():
    a = {"a": _npy(np.uint8([[1, 2]])), "a.scale": b"0.5", "a.zero_point": b"3"}
    yield Request("POST /gemm", _FORM, _form(a | {"b": b"g/w", "transpose_a": b"False"}))
    scales = {"b.scale": b"[0.1, 0.2]", "b.axis": b"1", "output": json.dumps(_OUTPUT).encode()}
    yield Request("POST /gemm", _FORM, _form(a | {"b": _npy(np.int8([[1, 2], [3, 4]]))} | scales))
    inputs = {"inputs.0": _npy(np.ones(2)), "inputs.1": b"[1, 2]", "axis": b"0"}
    yield Request("POST /concat", _FORM, _form(inputs))
    image = {"input": _npy(np.ones((1, 4, 4, 4), np.int8)), "weights": b"g/f", "strides": b"2,2"}
    yield Request("POST /conv", _FORM, _form(image))
    yield Request("POST /models/dense/infer", _FORM, _form({"inputs.x": _npy(np.ones((2, 4)))}))


def _npy_files():
    yield Request("PUT /weights/x?scale=[1,2]&axis=0", {}, _npy(np.ones((2, 3), np.int8)))
    yield Request("PUT /weights/x?quantize=int8", {}, _npy(np.ones((2, 4), ">f8")))
    yield Request("POST /requantize", _FORM, _form({"input": _npy(np.ones((2, 2), np.float16))}))


def _safetensors():
    for name, fields in FIELDS:
        if "NaN" not in str(fields):
            pieces = safetensors.encode_request(fields, tensor_fields(OPERATORS[name]))
            yield Request(f"POST /{name}", _BINARY, b"".join(pieces))
    yield Request("PUT /weights/x", {}, _GROUP)
    yield Request("PUT /weights/x?quantize=int8&axis=1", {}, _weights(w=Tensor(np.eye(2))))


def _v2():
    x = {"name": "x", "datatype": "FP32", "shape": [2, 4]}
    outputs = [{"name": "y", "parameters": {"classification": 2, "binary_data": True}}]
    text = {"id": "one", "inputs": [x | {"data": [*range(8)]}], "outputs": outputs}
    yield Request("POST /v2/models/dense/infer", {}, json.dumps(text).encode())
    x |= {"shape": [1, 2, 3, 3], "parameters": {"binary_data_size": 72}}
    text = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True, "device": "cpu"}})
    headers = {"inference-header-content-length": str(len(text))}
    yield Request("POST /v2/models/pools/versions/1/infer", headers, text.encode() + bytes(72))


def _texts():
    texts = ["a cat", "", "é 😀\0 שלום"]
    options = {"truncate": True, "truncation_direction": "left", "device": "cpu"}
    embedding = {"model": "a", "prompt_name": "x", "dimensions": 5, "normalize": False}
    for path, fields in [
        ("/v1/embeddings", {"input": texts, "encoding_format": "float"} | embedding),
        ("/v1/embeddings", {"input": "a " * 200, "encoding_format": "base64"} | options),
        ("/v1/rerank", {"query": "a", "documents": [{"text": "a"}], "return_documents": True}),
        ("/v2/rerank", {"query": "a", "documents": texts, "top_n": 2, "max_tokens_per_doc": 999}),
        ("/embed", {"inputs": texts} | embedding),
        ("/rerank", {"query": "a", "texts": texts, "raw_scores": True, "return_text": True}),
        ("/predict", {"inputs": [["a"], texts[:2]], "model": "b"} | options),
        ("/predict", {"inputs": texts[:2], "parameters": {}}),
        (
            "/similarity",
            {"inputs": {"source_sentence": "a", "sentences": texts}, "parameters": options},
        ),
        ("/tokenize?model=a", {"inputs": texts, "add_special_tokens": False, "prompt_name": "x"}),
    ]:
        yield Request(f"POST {path}", {}, json.dumps(fields).encode())


def _tflite():
    """Each operator in its second type, which is int8 if it has that."""
    for seed, (kind, declared) in enumerate(TFLITE_OPERATORS.items()):
        file = File(seed)
        CASES[kind](file, kind, declared.types[:2][-1])
        file.signature = {file.outputs[0]: "y"} if seed % 2 else {}
        yield Request("PUT /models/x", {}, file.save(appended=seed % 3 == 0))


SEEDS = {
    "texts": [*_texts()],
    "json": [*_json()],
    "multipart": [*_multipart()],
    "npy": [*_npy_files()],
    "safetensors": [*_safetensors()],
    "v2": [*_v2()],
    "tflite": [*_tflite()],
    "onnx": [Request("PUT /models/x", {}, model) for model in MODELS.values()],
}
