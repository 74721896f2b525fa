"""Finds the long lists of numbers in a large JSON text, so that they can be parsed in pieces.

Parsing holds the interpreter, and takes 16 bytes for each number. In one go, the largest body
would keep health probes waiting for a second.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

LARGE = 1 << 22  # bytes of a text that is worth the search
PIECE = 1 << 16
_MOST_TRIES = 1 << 14  # strings and lists; what lies behind so many is parsed in one go

_STRING_OR_LIST = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|\[', re.DOTALL)
_IN_A_LIST = b'[],0123456789+-.eE \t\r\n"NAIFTYnaifty'
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_DEPTH_CHANGE = bytes({ord("["): 1, ord("]"): 255}.get(byte, 0) for byte in range(256))


def find(text: bytes, position: int = 0) -> Iterator[tuple[int, int]]:
    """Where each starts and ends. Nothing is checked yet but their brackets."""
    return filter(None, islice(_tries(text, position), _MOST_TRIES))


def _tries(text: bytes, position: int) -> Iterator[tuple[int, int] | None]:
    searched = 0  # in vain; one more level is worth a try, for a list of lists and objects
    while match := _STRING_OR_LIST.search(text, position):
        start, position = match.span()
        end = 0
        if match[0] == b"[" and searched < 2 * len(text):
            end, closed = _numbers_end(text, start)
            if not (closed and _quotes_numbers_only(text[start:end])):
                searched, end = searched + end - start, 0
        position = max(position, end)
        yield (start, end) if end - start > PIECE else None


def _numbers_end(text: bytes, start: int) -> tuple[int, bool]:
    """Where the list at `start` closes, or else roughly where it stops holding numbers."""
    depth, size = 0, 64
    while piece := text[start : start + size]:
        changes = np.frombuffer(piece.translate(_DEPTH_CHANGE), np.int8)
        closes = False
        if piece.count(b"]") >= depth:
            closed = changes.cumsum(dtype=np.int32) == -depth
            if closes := bool(closed.any()):
                piece = piece[: closed.argmax() + 1]
        start += len(piece)
        if (foreign := piece.translate(None, _IN_A_LIST)) or closes:
            return start, not foreign
        depth, size = depth + int(changes.sum()), min(4 * size, PIECE)
    return start, False


def _quotes_numbers_only(text: bytes) -> bool:
    """Any other string could hold a bracket."""
    if b'"' not in text:
        return True
    words = map(text.lower().count, (b'"nan"', b'"infinity"', b'"-infinity"'))
    return text.count(b'"') == 2 * sum(words)


def shape_of(text: bytes, most: int) -> list[int] | None:
    """By the brackets and commas alone. None if it is ragged, or has over `most` dimensions."""
    skeleton = text.translate(None, _NOT_STRUCTURE)
    start = skeleton[:most]
    rank, shape, expected = len(start) - len(start.lstrip(b"[")), list[int](), b""
    for depth in range(1, rank + 1):
        size = skeleton.find(b"]" * depth) + depth - (rank - depth)
        shape.insert(0, (size - 1) // (len(expected) + 1))
        expected = b"[%s%s]" % ((expected + b",") * (shape[0] - 1), expected)
    return shape if skeleton == expected else None


def pieces(text: bytes) -> Iterator[bytes]:
    """The text, cut at commas. Each piece has the brackets that make it JSON of its own."""
    start = depth = 0
    while start < len(text):
        end = text.find(b",", start + PIECE)
        piece = text[start : end if end >= 0 else None]
        opened, depth = depth, depth + piece.count(b"[") - piece.count(b"]")
        yield b"[" * opened + piece + b"]" * depth
        start += len(piece) + 1
