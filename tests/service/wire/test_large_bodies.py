"""Bodies that are decoded in pieces, or refused, so that no step of it is long or large."""

import json
import random

import numpy as np
import pytest

from gemmserve import GemmserveError
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.compile.operator import Arity
from gemmserve.engine.tensors import safetensors
from gemmserve.service.wire import json as wire_json
from gemmserve.service.wire import long_lists, multipart, npy

ARITIES = {"a": Arity.ONE, "inputs": Arity.LIST}
GEMM = find_operator("gemm")
TEXTS = [
    '{"a": [[[1, 2.5], [3, -4e2]], [[5, 6], [7, 8]]], "pads": [1, 0, 2, 1]}',
    '{"a": {"data": [[1], [NaN], ["-Infinity"], [-Infinity]], "scale": [1,2,3,4,5,6,7,8,9]}}',
    '{"device": "[1, 2, 3] \\" [4, 5, 6]", "inputs": [[[1, 2], [3, 4]], [[5, 6, 7]]]}',
    '{"inputs": [[10, 20, 30, 40], {"data": [\r\n1,\t2, 3, 4]}, "w"], "nan": [["a"], ["]"]]}',
]


def decoded(text):
    try:
        fields = wire_json.decode(text.encode(), ARITIES)
    except GemmserveError:
        return None
    as_floats = json.dumps(fields, default=np.ndarray.tolist)
    return json.loads(as_floats, parse_int=float, parse_constant=str)


@pytest.mark.parametrize("piece", [1, 3, 8])
def test_json_in_pieces_is_read_as_it_is_whole(monkeypatch, piece):
    rng, texts = random.Random(piece), [*TEXTS]
    for _ in range(1500):
        text = rng.choice(TEXTS)
        for _ in range(rng.choice([1, 2])):
            at, new = rng.randrange(len(text)), rng.choice([*'[],1 "', "", "[1]", ",1", "[]"])
            text = text[:at] + new + text[at + rng.choice([0, 1, 2]) :]
        texts.append(text)
    whole = [decoded(text) for text in texts]
    assert all(whole[: len(TEXTS)])
    monkeypatch.setattr(long_lists, "LARGE", 0)
    monkeypatch.setattr(long_lists, "LONG", piece)
    monkeypatch.setattr(long_lists, "PIECE", piece)
    for text, expected in zip(texts, whole, strict=True):
        assert decoded(text) == expected, text


@pytest.mark.parametrize("form", ['{"a": %s}', '{"a": {"data": %s}}', '{"inputs": [%s, [1]]}'])
def test_a_large_text_is_never_parsed_at_once(monkeypatch, form):
    parse, sizes = wire_json._parse, []
    monkeypatch.setattr(
        wire_json, "_parse", lambda t, s, **k: sizes.append(len(t)) or parse(t, s, **k)
    )
    data = np.arange(700_000).reshape(7, -1, 100)
    [value] = wire_json.decode((form % data.tolist()).encode(), ARITIES).values()
    found = value["data"] if isinstance(value, dict) else value[0] if "inputs" in form else value
    assert np.array_equal(found, data)
    assert max(sizes) < 2 * long_lists.PIECE


@pytest.mark.parametrize(
    ("form", "item"),
    [
        (b"[%s{}]", b"{},"),
        (b'[%s""]', b'"a",'),
        (b'"%s"', b"\\n"),
        (b"[%s]", b"1"),
        (b"[%s", b"1,"),
    ],
)
def test_a_large_text_that_cannot_be_cut_is_refused_unparsed(form, item):
    with pytest.raises(GemmserveError, match="outside whole lists of numbers"):
        wire_json.decode(b'{"a": %s}' % (form % (item * (5_000_000 // len(item)))), ARITIES)


def test_a_large_text_may_be_made_of_many_small_tensors():
    tensor = {"dtype": "int8", "data": [[-100] * 50] * 20, "scale": [0.5] * 50, "axis": 1}
    text = json.dumps({"inputs": [tensor] * 1024}).encode()
    assert len(text) > long_lists.LARGE
    inputs = wire_json.decode(text, ARITIES)["inputs"]
    assert [one["data"].sum() for one in inputs] == [-100_000] * 1024


def form(**parts):
    head = b'--xy\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + content + b"\r\n" for name, content in parts.items())
    return multipart.decode(body + b"--xy--\r\n", "multipart/form-data; boundary=xy", GEMM)


@pytest.mark.parametrize("piece", [1, 5, 64])
def test_a_form_may_be_cut_anywhere(monkeypatch, piece):
    monkeypatch.setattr(multipart, "_PIECE", piece)
    data = np.frombuffer(b"\r\n--x\r\n--xyz\r\n--xy-\r\r\n-" * 9, np.uint8)
    fields = form(a=b"".join(npy.encode(data)), axis=b"0")
    assert (fields["a"]["data"].tobytes(), fields["axis"]) == (data.tobytes(), 0)


def test_the_text_of_a_form_is_limited_in_all():
    with pytest.raises(GemmserveError, match="at most 16 MiB"):
        form(a=b" " * (9 << 20), b=b" " * (9 << 20))


@pytest.mark.parametrize("item", ['"a"', "0.5", '"\\\\"', '"\\""'])
def test_a_safetensors_header_holds_few_values_outside_its_strings(item):
    def read(header):
        return safetensors.read_header(
            len(header).to_bytes(8, "little") + header.encode(), 8 + len(header)
        )

    items = f"[{f'{item},' * 1_100_000}0]"
    with pytest.raises(GemmserveError, match="at most"):
        read(f'{{"a": {items}}}')
    assert read(json.dumps({"__metadata__": {"note": items}})).metadata == {"note": items}
