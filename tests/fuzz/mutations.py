"""Changes to a request that keep its framing intact, so that they reach what lies behind it."""

import ast
import json
import math
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import Message

from gemmserve.engine.importers.onnx.operators import OPERATORS as ONNX_OPERATORS
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.tensors.operands import TENSOR_FIELDS
from gemmserve.service.wire import media
from tests.fuzz.seeds import BOUNDARY, FIELDS

_SMALL = [*range(-2, 10), 16, 17, 33, 64]
_EDGES = [
    s * (2**n + d) for n in (7, 8, 15, 16, 24, 30, 31, 32, 63, 64) for d in (-1, 0) for s in (1, -1)
]
_WHOLE = [*_SMALL * 3, *_EDGES, 1000, 20_000, 10**6, 10**8]
_LENGTHS = [*_SMALL, 0, 300, 20_000, 65_535, 10**6, 2**24, 10**8, 2**30, 2**31 - 1, 2**31]
_REAL = [
    0.5,
    -0.5,
    -0.0,
    1e-3,
    1e-9,
    1e-20,
    2e-38,
    1e-45,
    1e9,
    1e20,
    3e38,
    1e39,
    1e308,
    math.inf,
    math.nan,
]
# Words that can stand in for each other.
_KINS = [
    words.split()
    for words in (
        "float32 uint8 int8 int16 int32 QSYMM8",
        "F16 F32 F64 BF16 I8 I16 I32 I64 U8 U64 BOOL",
        "FP16 FP32 FP64 UINT8 INT64 BYTES",
        "<f2 <f4 >f4 <f8 >f8 <f16 |i1 |u1 >i2 <u8 |b1 |O <U1 <c8 |V0 2i4 <M8[s]",
        "relu relu6 sigmoid tanh hard_swish",
        "float single double double_f32",
        "NCHW NHWC HWIO OHWI",
        "same valid acl zero",
        "NOTSET VALID SAME_LOWER SAME_UPPER",
        "auto cpu opencl",
        "NaN Infinity -Infinity",
        "a b x y g g/w g/b g/f",
    )
]
_WORDS = [word for kin in _KINS for word in kin[:2]]
_WORDS += ["", " ", "\0", "\r\n", "é²٣", "\ud800", "../x", f"g@sha256:{0:064}", "9" * 9000]
_KEYS = sorted(
    {
        name
        for operator in OPERATORS.values()
        for name in operator.model_fields
        if "_to_" not in name
    }
    | {*TENSOR_FIELDS, "min", "max", "parameters", "classification", "single", "quantization"}
)
_OPTIONS = [option for _, fields in FIELDS for option in fields.items()]
_MOST_DATA = 4096
_ATTRIBUTES = sorted({name for one in ONNX_OPERATORS.values() for name in one.attributes})
_ACCEPT = ["*/*", *media.ANSWERS]
_LENGTH = "inference-header-content-length"


class Mutator:
    """`scramble` changes bytes with no regard to their meaning."""

    def __init__(self, rng, scramble=None):
        self._rng = rng
        self._pick = rng.choice
        self._scramble = scramble or self._splice

    def request(self, request):
        headers, body = {**request.headers, "accept": self._pick(_ACCEPT)}, request.body
        for _ in range(self._pick([1, 1, 2, 3])):
            if self._chance(0.1):
                body = self._scramble(body)
            elif request.line.startswith("PUT /models"):
                body = self._tflite(body) if body[4:8] == b"TFL3" else self._onnx(body)
            elif _LENGTH in headers:
                end = int(headers[_LENGTH])
                body = (text := self._file(body[:end])) + body[end:]
                headers[_LENGTH] = str(len(text))
            else:
                body = self._form(body) if body.startswith(BOUNDARY) else self._file(body)
        return request._replace(headers=headers, body=body)

    def _chance(self, probability):
        return self._rng.random() < probability

    def _splice(self, data):
        start, length = self._rng.randint(0, len(data)), self._pick([0, 1, 1, 4, 1000])
        new = self._pick([b"", self._rng.randbytes(length), data[start : start + length] * 2])
        return data[:start] + new + data[start + length :]

    def _form(self, body):
        parts = body.split(BOUNDARY)
        index = self._rng.randrange(1, max(2, len(parts) - 1))
        head, gap, content = parts[index].removesuffix(b"\r\n").partition(b"\r\n\r\n")
        if self._chance(0.3):
            name = ".".join(self._rng.choices([*_KEYS, "0", "1"], k=self._pick([1, 1, 2])))
            head = head.replace(b'name="', b'name="%s"; was="' % name.encode())
            parts.insert(index, parts[index])
        else:
            content = self._file(content)
        parts[index] = head + gap + content + b"\r\n"
        return BOUNDARY.join(parts)

    def _file(self, data):
        kind = media.sniff(data)
        with suppress(
            ValueError, SyntaxError, TypeError, KeyError, AttributeError, ArithmeticError
        ):
            if kind == media.NPY:
                return self._npy(data)
            if kind == media.SAFETENSORS:
                return self._safetensors(data)
            return self._text(data).encode()
        return self._scramble(data)

    def _npy(self, file):
        end = 10 + int.from_bytes(file[8:10], "little")
        header, data = self._value(ast.literal_eval(file[10:end].decode())), file[end:]
        if self._chance(0.7):
            data = self._data(header["shape"], int(header["descr"][2:]))  # as in "<f4"
        text = ascii(header).encode()
        return file[:8] + len(text).to_bytes(2, "little") + text + data

    def _safetensors(self, file):
        end = 8 + int.from_bytes(file[:8], "little")
        header, data = self._value(json.loads(file[8:end])), file[end:]
        if self._chance(0.7):
            data = b""
            for entry in (entry for name, entry in header.items() if name != "__metadata__"):
                start = len(data)
                data += self._data(entry["shape"], int(entry["dtype"].lstrip("BFIU")) // 8)
                entry["data_offsets"] = [start, len(data)]
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data

    def _data(self, shape, width):
        return self._rng.randbytes(min(math.prod([*map(int, shape), width]), _MOST_DATA))

    def _text(self, text):
        value = json.loads(text)
        if self._chance(0.1):
            return json.dumps(self._resized(value, self._rng.randint(1, 5), self._pick(_LENGTHS)))
        if isinstance(value, dict) and self._chance(0.15):
            return json.dumps(value | dict([self._pick(_OPTIONS)]))
        return json.dumps(self._value(value))

    def _resized(self, value, old, new):
        """With another length in every shape, so that the shapes still fit each other."""
        if isinstance(value, list):
            return [self._resized(item, old, new) for item in value]
        if not isinstance(value, dict):
            return value
        if not isinstance(value.get("shape"), list):
            return {key: self._resized(item, old, new) for key, item in value.items()}
        shape = [new if length == old else length for length in value["shape"]]
        return (
            value
            | {"shape": shape}
            | ({"data": [*self._data(shape, 1)]} if "data" in value else {})
        )

    def _value(self, value):
        if self._chance(0.06) or value in ({}, [], (), None):
            return self._anything(value)
        if isinstance(value, dict):
            return self._object(dict(value))
        if isinstance(value, list | tuple):
            return type(value)(self._list(list(value), self._value))
        if isinstance(value, str) and value.startswith('{"'):
            return self._text(value)
        if isinstance(value, str):
            return self._pick(
                next((kin for kin in _KINS if value in kin and self._chance(0.8)), _WORDS)
            )
        if isinstance(value, bool):
            return not value
        return self._pick(_WHOLE if isinstance(value, int) and self._chance(0.9) else _REAL)

    def _anything(self, old):
        many = [self._pick([0.5, 1, 2])] * self._pick([1, 2, 4, 9])
        plain = [self._pick(pool) for pool in (_WHOLE, _REAL, _WORDS)]
        nested = [[old], [old, old], {self._pick(_KEYS): old}]
        return self._pick([None, True, [], {}, many, *plain, *plain, *nested])

    def _object(self, members):
        key = self._pick(list(members))
        if self._chance(0.1):
            del members[key]
        elif self._chance(0.15):
            members[self._pick(_KEYS)] = self._anything(members[key])
        elif "data" in members and self._chance(0.3):  # another shape, with data that fits
            members["shape"] = self._shape(members.get("shape") or np.shape(members["data"]))
            members["data"] = self._rng.choices([0, 1, 100, 127], k=math.prod(members["shape"]))
        else:
            members[key] = self._value(members[key])
        return members

    def _shape(self, shape):
        shape = self._list(list(shape), lambda _: self._pick(_SMALL[3:])) if shape else [1]
        return (
            shape
            if all(type(n) is int and n > 0 for n in shape) and math.prod(shape) < 4096
            else [1]
        )

    def _list(self, items, change):
        index = self._rng.randrange(len(items))
        if self._chance(0.1):
            del items[index]
        elif self._chance(0.1):
            items.insert(index, self._pick(items))
        else:
            items[index] = change(items[index])
        return items

    def _tflite(self, data):
        """Its indices, lengths, options and scales are words. Most of the rest is weights."""
        words = np.frombuffer(data, np.int32, len(data) // 4).copy()
        small = np.flatnonzero((words > -200) & (words < 200) | (words >> 27 == 7)).tolist()
        place = (
            self._pick(small) if small and self._chance(0.8) else self._rng.randrange(len(words))
        )
        scale = np.float32(self._pick([0, -1, 1e-42, 1e-30, 3e9, 1e38, np.inf, np.nan]))
        whole = self._pick([-(2**31), -1, 0, 65535, 65536, 2**31 - 1, self._rng.randrange(12)])
        if self._chance(0.25):  # a type, an operator or a flag
            words.view(np.uint8)[4 * place + self._pick([0, 3])] = self._rng.randrange(
                self._pick([10, 160])
            )
        else:
            words[place] = scale.view(np.int32) if words[place] >> 27 == 7 else whole
        return words.tobytes() + data[words.nbytes :]

    def _onnx(self, data):
        with suppress(Exception):  # what is damaged already may not bear these changes
            model = onnx.load_model_from_string(data)
            graph = model.graph
            self._names = [
                "",
                *(name for node in graph.node for name in (*node.input, *node.output)),
            ]
            if self._chance(0.3):
                self._constant(self._pick(graph.initializer))
            elif self._chance(0.15):
                dimension = self._pick(self._pick(graph.input).type.tensor_type.shape.dim)
                dimension.dim_value = self._pick(_LENGTHS)
            elif self._chance(0.15):
                value = self._pick([self._pick(_WHOLE), 0.5, self._rng.choices(_WHOLE, k=2)])
                attribute = onnx.helper.make_attribute(self._pick(_ATTRIBUTES), value)
                self._pick(graph.node).attribute.append(attribute)
            else:
                self._message(self._pick([model, graph, *graph.input, *graph.node]))
            return model.SerializeToString()
        return self._scramble(data)

    def _constant(self, tensor):
        array = onnx.numpy_helper.to_array(tensor).copy()
        with np.errstate(all="ignore"):
            if self._chance(0.3):
                array = np.resize(array, self._pick([self._shape(array.shape), [0], []]))
            elif self._chance(0.2):
                array = array.astype(
                    self._pick(["f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "?"])
                )
            else:
                pool = _REAL if array.dtype.kind == "f" else _WHOLE
                array.flat[self._rng.randrange(array.size)] = np.array(self._pick(pool)).astype(
                    array.dtype
                )
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))

    def _message(self, message):
        field, value = self._pick(message.ListFields())
        if self._chance(0.05):
            message.ClearField(field.name)
        elif field.is_repeated:
            items = self._list(list(value), lambda item: self._member(field.name, item))
            message.ClearField(field.name)
            getattr(message, field.name).extend(items)
        elif isinstance(value, Message):
            self._message(value)
        else:
            setattr(message, field.name, self._member(field.name, value))
        return message

    def _member(self, name, value):
        if isinstance(value, Message):
            return self._message(value)
        if isinstance(value, str):
            return self._pick(list(ONNX_OPERATORS) if name == "op_type" else self._names)
        if isinstance(value, bytes):
            return self._pick(
                [self._scramble(value), self._value(value.decode("latin-1")).encode()]
            )
        return self._pick(_REAL if isinstance(value, float) else _WHOLE)
