"""Forms, as `curl -F` sends them: file parts are .npy or images, and text parts are fields."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from gemmserve.engine.compile.form import MAX_TENSORS
from gemmserve.engine.compile.operator import Arity, Operator, tensor_fields
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.images.decoding import is_image_file
from gemmserve.engine.images.requests import ImageTask
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.wire import dotted, json, media, npy

if TYPE_CHECKING:
    from python_multipart.multipart import MultipartCallbacks

GROWTH = 2  # the body, and its parts

_MAX_PARTS = 6 * MAX_TENSORS
_MAX_TEXT_SIZE = 1 << 24
_PIECE = 1 << 18  # bytes that are parsed at once, so that other threads get their turn
_DISPOSITION = re.compile(rb"^content-disposition(.*)", re.IGNORECASE | re.MULTILINE)
_NON_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_LISTS_OF_A_TENSOR = (".shape", ".scale", ".zero_point")
_NUMBERS = re.compile(r"[-+.\d][-+.\deE, ]*")


def decode(body: Bytes, content_type: str, operator: type[Operator]) -> dict[str, Any]:
    """A request's fields. Text is read by the type that `operator` declares for its field."""
    parts, files = [part.read() for part in _parts(body, content_type)], []
    if "images" in operator.model_fields:
        only = issubclass(operator, ImageTask)
        marked = [(part, _is_image(part[0], part[2], only)) for part in parts]
        files = [content for (_, _, content), is_image in marked if is_image]
        parts = [part for part, is_image in marked if not is_image]
    if sum(len(content) for _, is_file, content in parts if not is_file) > _MAX_TEXT_SIZE:
        raise GemmserveError("a form's text may take at most 16 MiB; send .npy files", "too_large")
    values = [
        (name, npy.decode(content, name) if is_file else _text_field(name, content, operator))
        for name, is_file, content in parts
    ]
    fields = dotted.nest({}, _gather_lists(values, operator), tensor_fields(operator))
    if files and "images" in fields:
        raise invalid("images", "has both files and text, whose order would be lost; send files")
    return fields | {"images": files} if files else fields


def _is_image(name: str, content: Bytes, takes_no_tensors: bool) -> bool:
    """A file counts under any name. One of another format is to be refused as an image."""
    if is_image_file(content) or (takes_no_tensors and 0 in content):
        return True
    return name.lower() == "images" and not bytes(content).isascii()


def parse_text(text: str, field: str) -> Any:
    """A value as people type it in a form or a query: JSON, `True`, `.5`, `2,2` or a word."""
    text = text.strip()
    if text.lower() in ("true", "false", "null"):
        return {"true": True, "false": False}.get(text.lower())
    if _NON_FINITE.fullmatch(text) and field.lower().endswith(json.NUMBER_FIELDS):
        return float(text)
    if _NUMBERS.fullmatch(text):
        if "," in text and field.endswith(("scale", "zero_point")):
            raise invalid(field, "has a comma; write 0.5 for a number, or [1, 2] for a list")
        try:
            numbers = [int(n) if n.strip(" +-").isdigit() else float(n) for n in text.split(",")]
        except ValueError:
            return text
        return numbers if "," in text else numbers[0]
    if not text.startswith(("[", "{", '"')):
        return text
    document = json.Document(text.encode(), shorten(field))
    return document.plain(document.root, field)


def _text_field(name: str, content: Bytes, operator: type[Operator]) -> Any:
    try:
        text = str(content, "utf-8-sig").strip()
    except UnicodeDecodeError:
        raise invalid(name, "is neither UTF-8 text nor a .npy file", "unreadable") from None
    arities = tensor_fields(operator)
    arity = Arity.ONE if dotted.names_tensor(name, arities) else arities.get(name.lower())
    if arity is not None:
        if not text.startswith(("[", "{")):
            return text  # the name of stored weights, even if it looks like a number
        return json.decode_tensor(text.encode(), name, arity)
    takes_words = _declared_types(operator).get(name.lower(), set()) - {"array"} == {"string"}
    if takes_words and text != "null" and not text.startswith(("[", '"')):
        return text  # such as an output that is called 495
    return parse_text(text, name)


def _gather_lists(values: list[tuple[str, Any]], operator: type[Operator]) -> list[tuple[str, Any]]:
    """A form gives a list by repeating its name, as in `-F outputs=x -F outputs=y`."""
    arities, types = tensor_fields(operator), _declared_types(operator)

    def takes_list(name: str) -> bool:
        if dotted.names_tensor(name, arities):
            return False
        return "array" in types.get(name.lower(), ()) or name.lower().endswith(_LISTS_OF_A_TENSOR)

    gathered: list[tuple[str, Any]] = []
    lists: dict[str, list[Any]] = {}
    for name, value in values:
        key = name.lower()
        if arities.get(key) == Arity.LIST and not isinstance(value, list | dict):
            tensors = lists.setdefault(key, [])
            gathered.append((f"{key}.{len(tensors)}", value))
            tensors.append(value)
        elif type(value) in (str, int, float) and takes_list(name):
            lists.setdefault(key, []).append(value)
        else:
            gathered.append((name, value))
    for key, items in lists.items():
        if key not in arities:
            gathered.append((key, items if len(items) > 1 or key.endswith(".shape") else items[0]))
    return gathered


@cache
def _declared_types(operator: type[Operator]) -> dict[str, set[str]]:
    """The JSON types that each field or its items may have."""

    def types(schema: dict[str, Any]) -> set[str]:
        inner = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
        own = "object" if "$ref" in schema else schema.get("type", "null")
        return {own}.union(*map(types, inner)) - {"null"}

    return {name: types(one) for name, one in operator.model_json_schema()["properties"].items()}


@dataclass
class _Part:
    headers: bytearray = field(default_factory=bytearray)
    content: bytearray = field(default_factory=bytearray)

    def read(self) -> tuple[str, bool, Bytes]:
        """Its name, whether it is a file, and its content."""
        disposition = _DISPOSITION.search(self.headers)
        options = parse_options_header(bytes(disposition[1]))[1] if disposition else {}
        if b"name" not in options:
            raise _unreadable("a part has no name")
        # Some clients give every part a file name, and others none.
        named_npy = options.get(b"filename", b"").lower().endswith(b".npy")
        is_file = named_npy or media.sniff(self.content) != media.JSON
        return options[b"name"].decode(errors="replace"), is_file, self.content


def _parts(body: Bytes, content_type: str) -> list[_Part]:
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise _unreadable("its Content-Type names no boundary")
    parts: list[_Part] = []
    ends: list[bool] = []

    def begin() -> None:
        if len(parts) == _MAX_PARTS:
            raise GemmserveError(f"a form may have at most {_MAX_PARTS} parts", "too_large")
        parts.append(_Part())

    callbacks: MultipartCallbacks = {
        "on_part_begin": begin,
        "on_header_begin": lambda: parts[-1].headers.extend(b"\n"),
        "on_header_field": lambda data, start, end: parts[-1].headers.extend(data[start:end]),
        "on_header_value": lambda data, start, end: parts[-1].headers.extend(data[start:end]),
        "on_part_data": lambda data, start, end: parts[-1].content.extend(
            memoryview(data)[start:end]
        ),
        "on_end": lambda: ends.append(True),
    }
    try:
        parser = MultipartParser(boundary, callbacks)
        for start in range(0, len(body), _PIECE):
            parser.write(bytes(memoryview(body)[start : start + _PIECE]))
    except FormParserError:
        raise _unreadable("its boundaries or part headers are damaged") from None
    if not ends:
        raise _unreadable("it ends before its closing boundary")
    return parts


def _unreadable(reason: str) -> GemmserveError:
    return GemmserveError(f"the form is not valid {media.MULTIPART}: {reason}", "unreadable")
