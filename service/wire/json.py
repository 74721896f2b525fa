"""JSON. Tensor data goes between text and arrays without becoming Python numbers."""

from __future__ import annotations

import json as python_json
import math
import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson
import simdjson

from gemmserve.engine.compile.form import MAX_NESTING, MAX_TENSORS, check_count
from gemmserve.engine.compile.operator import Arity
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.tensors.arrays import LiteralArray
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array
from gemmserve.service.wire import long_lists, media
from gemmserve.service.wire.long_lists import LongList

GROWTH = 24  # parsed JSON, its 8-byte values and their tensors, over the text at its densest

# The ends of the names whose values are real numbers, and so may be spelt as non-finite ones.
NUMBER_FIELDS = ("scale", "zero_point", "clip", "alpha", "beta", ".min", ".max", ".leaky_relu")

_NON_FINITE = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf}
# Python's json module writes these bare. Strings are matched so that they are passed over.
_STRING_OR_OTHER = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|[^"]+', re.DOTALL)
# JavaScript and Go write floats below 1e21 in full, and simdjson takes them for oversized integers.
_LONG_INTEGER = re.compile(rb"(?<![\d.])(\d{19,}+)(?![.eE])")
_STARTS_WITH_BOOL = re.compile(rb"[\[\s]*+[tf]")
_SHORT_LIST = 8
_LOCATED_AT_MOST = 1 << 20  # bytes that are parsed again, to tell where their mistake is
_PARSED_AT_MOST = long_lists.LARGE  # bytes at once
_MAX_PLAIN_ITEMS = 100_000  # in all of a document's lists that are not tensors


def dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def decode(
    body: Bytes, tensor_fields: Mapping[str, Arity], subject: str = "the body"
) -> dict[str, Any]:
    """A request's fields."""
    document = Document(body, subject)
    if not isinstance(document.root, simdjson.Object):
        raise GemmserveError(f"{subject} must be a JSON object of fields", "invalid")
    fields = {
        key: document.field(value, key, tensor_fields.get(key.lower()))
        for key, value in members(document.root, "")
    }
    document.finish()
    return fields


def decode_tensor(text: Bytes, field: str, arity: Arity = Arity.ONE) -> Any:
    """A text that is the value of one tensor field."""
    document = Document(text, shorten(field))
    value = document.field(document.root, field, arity)
    document.finish()
    return value


class Document:
    """Parsed JSON, whose parts become tensors or plain values as they are asked for."""

    def __init__(self, text: Bytes, subject: str = "the body") -> None:
        self._subject = subject
        self._brackets = 0  # not yet accounted for
        self._arrays: list[tuple[simdjson.Array, int, str]] = []
        self._plain_items = 0
        self._long: dict[str, LongList] = {}  # unparsed, by the word that stands in for each
        self.root = self._read(bytes(text))

    def finish(self) -> None:
        """Refuses a list that stands where a number should, which `array` flattens unawares."""
        for value, lists, field in self._arrays if self._brackets else ():
            if value.mini.count(b"[") != lists:  # type: ignore[arg-type]  # it is bytes
                raise _ragged(field)

    def field(self, value: Any, field: str, arity: Arity | None) -> Any:
        if arity is None:
            return self.plain(value, field)
        if arity == Arity.ONE:
            return self.tensor(value, field)
        if isinstance(value, simdjson.Object):
            return {key: self.tensor(item, f"{field}.{key}") for key, item in members(value, field)}
        if isinstance(value, simdjson.Array):
            check_count(field, len(value := self._opened(value)))
            self._brackets -= 1
            return [self.tensor(item, f"{field}.{index}") for index, item in enumerate(value)]
        return value

    def tensor(self, value: Any, field: str) -> Any:
        if isinstance(value, simdjson.Array):
            return self.array(value, field)
        if not isinstance(value, simdjson.Object):
            return value
        return {
            key: self.array(item, f"{field}.{key}")
            if key.lower() == "data" and isinstance(item, simdjson.Array)
            else self.plain(item, f"{field}.{key}")
            for key, item in members(value, field)
        }

    def plain(self, value: Any, field: str, depth: int = 0) -> Any:
        """Python's own types, but for long lists of numbers, which are scales or zero points."""
        if depth > MAX_NESTING:
            raise invalid(field, "is nested too deeply")
        if isinstance(value, simdjson.Object):
            return {k: self.plain(v, f"{field}.{k}", depth + 1) for k, v in members(value, field)}
        if isinstance(value, str) and field.lower().endswith(NUMBER_FIELDS):
            return _NON_FINITE.get(value.lower(), value)
        if not isinstance(value, simdjson.Array):
            return int(value) if _is_whole(value) else value
        is_long = len(value) > _SHORT_LIST or self._unparsed(value)
        if is_long and field.lower().endswith(("scale", "zero_point")):
            return self.array(value, field)
        self._plain_items += len(value := self._opened(value))
        if self._plain_items > _MAX_PLAIN_ITEMS:
            raise invalid(field, "is too long a list")
        self._brackets -= 1
        return [self.plain(item, field, depth + 1) for item in value]

    def array(self, value: simdjson.Array, field: str) -> Array:
        if long := self._unparsed(value):
            self._brackets -= 1
            return _long_array(long, field, self._subject)
        shape: list[int] = []
        first: Any = value
        while isinstance(first, simdjson.Array):
            shape.append(len(first))
            if len(shape) > MAX_RANK or not shape[-1]:
                raise invalid(field, f"must have at most {MAX_RANK} dimensions, none of them empty")
            first = first[0]
        rows = _rows(value, shape, field)
        if (data := _at_once(value)) is None:
            data = _one_by_one(chain.from_iterable(rows), type(first) is bool, field)
        deque(rows, maxlen=0)  # checks their lengths
        if data.size != math.prod(shape):
            raise _ragged(field)
        lists = sum(math.prod(shape[:axis]) for axis in range(len(shape)))
        self._brackets -= lists
        self._arrays.append((value, lists, field))
        return _as_written(data.reshape(shape))

    def _read(self, text: bytes, start: int = 0) -> Any:
        """Parses all but the long lists from `start` on."""
        if len(text) > long_lists.LARGE:
            parts, position = [], 0
            for long in long_lists.find(text, start):
                self._long[word := secrets.token_hex(16)] = long
                parts += [text[position : long.start], b'["%s"]' % word.encode()]
                position = long.end
            text = b"".join([*parts, text[position:].rstrip()])
        self._brackets += long_lists.count(text, "[")
        return _parse(text, self._subject, in_part=bool(self._long))

    def _unparsed(self, value: simdjson.Array) -> LongList | None:
        word = value[0] if self._long and len(value) == 1 else None
        return self._long.get(word) if isinstance(word, str) else None

    def _opened(self, value: simdjson.Array) -> Any:
        """A list whose items are wanted one by one."""
        if long := self._unparsed(value):
            self._brackets -= 1
            return self._read(long.whole(), 1)
        return value


def _long_array(long: LongList, field: str, subject: str) -> Array:
    shape = long.shape(MAX_RANK)
    if shape is None:
        raise invalid(field, f"is ragged, or has over {MAX_RANK} dimensions")
    is_bool = bool(_STARTS_WITH_BOOL.match(long.text, long.start))
    parts = []
    for piece in long.pieces():
        if is_bool or (part := _at_once(_parse(piece, subject, in_part=True))) is None:
            flat = _parse(b"[%s]" % piece.translate(None, b"[]"), subject, in_part=True)
            part = _one_by_one(flat, is_bool, field)
        parts.append(part)
    if sum(map(len, parts)) != math.prod(shape):
        raise _ragged(field)
    return _as_written(np.concatenate(parts).reshape(shape))


def members(value: simdjson.Object, field: str) -> Iterator[tuple[str, Any]]:
    """Unlike `items`, this leaves arrays unconverted."""
    if len(value) > MAX_TENSORS:
        raise invalid(field or "body", f"has more than {MAX_TENSORS} members")
    seen = set()
    for key in value:
        if key in seen or "\0" in key:
            complaint = "is given twice" if key in seen else "is not a valid name"
            raise invalid(f"{field}.{key}" if field else key, complaint)
        seen.add(key)
        yield key, value[key]


def _is_whole(value: object) -> bool:
    """JSON has one kind of number, and some programs write every one with a point."""
    return type(value) is float and (text := repr(value)).endswith(".0") and text != "-0.0"


def _parse(text: bytes, subject: str, in_part: bool) -> Any:
    """`in_part`, positions in the text are not those of what was sent."""
    if len(text) > _PARSED_AT_MOST:
        message = f"{subject} has over 4 MiB outside whole lists of numbers; send data as those"
        raise GemmserveError(message, "too_large")
    with suppress(ValueError, RuntimeError):
        return simdjson.Parser().parse(text)
    try:
        return _parse_long_integers(_quote_non_finite(text))
    except (ValueError, RuntimeError) as error:
        reason = str(error).partition(": ")[2].partition(".")[0] or "it is not UTF-8"
    if not in_part and len(text) <= _LOCATED_AT_MOST:
        try:
            python_json.loads(text.decode("utf-8-sig"))
        except python_json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        except (ValueError, RecursionError):
            pass
    cure = {
        media.NPY: "it is a .npy file; use curl -F a=@a.npy, or for a model -F inputs.NAME=@a.npy",
        media.NPZ: "it is a .npz file; send its arrays as .npy files, with curl -F a=@a.npy",
        media.SAFETENSORS: f"it is safetensors; send Content-Type: {media.SAFETENSORS}",
    }.get(media.sniff(text), f"{reason[:1].lower()}{reason[1:120]}")
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        cure = "it is UTF-16; save it as UTF-8"
    elif text[-5:].lower().endswith((b".json", b".npy")):
        cure = "it is a file's name; to send the file, put @ before it"
        if b"=@" in text[:200]:
            cure = "it names files for a form; give them to curl with -F, not -d"
    raise GemmserveError(
        f"{subject} is not valid JSON: {cure if text else 'it is empty'}", "unreadable"
    )


def _parse_long_integers(text: bytes) -> Any:
    try:
        return simdjson.Parser().parse(text)
    except (ValueError, RuntimeError) as error:
        if not str(error).startswith("BIGINT"):
            raise
    text = _STRING_OR_OTHER.sub(lambda part: part[1] or _LONG_INTEGER.sub(rb"\1.0", part[0]), text)
    return simdjson.Parser().parse(text)


def _quote_non_finite(text: bytes) -> bytes:
    if b"NaN" not in text and b"Infinity" not in text:
        return text

    def quoted(part: bytes) -> bytes:
        part = part.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"')
        return part.replace(b'-"Inf', b'"-Inf')

    return _STRING_OR_OTHER.sub(lambda match: match[1] or quoted(match[0]), text)


def _rows(value: Any, shape: list[int], field: str) -> Iterator[simdjson.Array]:
    """The innermost lists, checking that every list has the length of the first at its depth."""
    if not isinstance(value, simdjson.Array) or len(value) != shape[0]:
        raise _ragged(field)
    if len(shape) == 1:
        yield value
    else:
        inner = shape[1:]
        for item in value:
            yield from _rows(item, inner, field)


def _ragged(field: str) -> GemmserveError:
    return invalid(field, "is ragged; every row must have the same length")


def _as_written(data: Array) -> Array:
    """`true` and `false` state their type, and numbers do not."""
    return data if data.dtype == np.bool_ else data.view(LiteralArray)


def _at_once(value: simdjson.Array) -> Array | None:
    """As NumPy reads a list: int64 if every number is written as an integer, and else float64."""
    with suppress(TypeError, ValueError):
        return np.frombuffer(value.as_buffer(of_type="i"), np.int64)
    with suppress(TypeError):
        return np.frombuffer(value.as_buffer(of_type="d"), np.float64)
    return None


def _one_by_one(items: Iterable[Any], is_bool: bool, field: str) -> Array:
    if is_bool:
        return np.fromiter((_bool(item, field) for item in items), np.bool_)
    return np.fromiter((_number(item, field) for item in items), np.float64)


def _bool(item: Any, field: str) -> bool:
    if type(item) is not bool:
        raise invalid(field, "must hold either numbers only, or true and false only")
    return item


def _number(item: Any, field: str) -> float:
    if type(item) in (int, float):
        return float(item)
    if isinstance(item, str) and item.lower() in _NON_FINITE:
        return _NON_FINITE[item.lower()]
    if item is None:
        raise invalid(field, 'holds null, but must hold numbers only; write "NaN" if you mean that')
    if isinstance(item, str):
        cure = 'only "NaN", "Infinity" and "-Infinity" go in quotes'
        raise invalid(field, f"holds a string, but must hold numbers only; {cure}")
    raise invalid(field, "must hold numbers only")
