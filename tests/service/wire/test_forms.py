"""A form's text is read by the type that its field declares."""

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.api.operators import find_operator
from gemmserve.service.wire import multipart
from tests.service.wire.test_encodings import npy


def decode(operator, *parts):
    body = b""
    for part in parts:
        name, content = part.encode().split(b"=", 1) if isinstance(part, str) else part
        body += b'--x\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % (name, content)
    content_type = "multipart/form-data; boundary=x"
    return multipart.decode(body + b"--x--\r\n", content_type, find_operator(operator))


@pytest.mark.parametrize("word", ["495", "007", "1e3", "1,2", "True", "nan", "{a}"])
def test_a_name_stays_text(word):
    assert decode("infer", f"outputs={word}") == {"outputs": word}
    assert decode("qlstm", f"weights={word}") == {"weights": word}


@pytest.mark.parametrize(
    ("operator", "parts", "fields"),
    [
        ("infer", ["outputs=495", "Outputs=y"], {"outputs": ["495", "y"]}),
        ("infer", ['outputs=["495", "y"]'], {"outputs": ["495", "y"]}),
        ("infer", ["inputs.x.shape=w"], {"inputs": {"x.shape": "w"}}),
        ("conv", ["strides=2", "pads=1", "pads=0"], {"strides": 2, "pads": [1, 0]}),
        ("gemm", ["b.scale=0.5", "b.scale=2"], {"b": {"scale": [0.5, 2]}}),
        ("gemm", ["a.shape=4"], {"a": {"shape": [4]}}),
        ("concat", ["inputs=1", "inputs=w"], {"inputs": ["1", "w"]}),
    ],
)
def test_a_repeated_field_is_a_list(operator, parts, fields):
    assert decode(operator, *parts) == fields


def test_repeated_files_keep_their_order_and_take_their_fields():
    files = [(b"inputs", npy(np.int8([n]))) for n in range(12)]
    inputs = decode("concat", *files, "inputs.11.scale=2")["inputs"]
    assert [one["data"].item() for one in inputs] == list(range(12))
    assert inputs[11]["scale"] == 2


@pytest.mark.parametrize(
    ("operator", "parts"),
    [
        ("gemm", ["alpha=1", "alpha=2"]),
        ("gemm", ["b=w", "b=v"]),
        ("conv", ["pads=1,1", "pads=2"]),
        ("infer", ['outputs=["x"]', "outputs=y"]),
    ],
)
def test_other_repeats_are_refused(operator, parts):
    with pytest.raises(GemmserveError, match="twice") as refusal:
        decode(operator, *parts)
    assert refusal.value.field == parts[0].partition("=")[0]
