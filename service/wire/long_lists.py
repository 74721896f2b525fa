"""Finds the long lists of numbers in a large JSON text, so that they can be parsed in pieces.

Parsing holds the interpreter, and takes 16 bytes for each number. In one go, the largest body
would keep health probes waiting for a second. NumPy does the scanning, because the methods of
`bytes` would take longer than the parsing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LARGE = 1 << 22  # bytes of a text that is worth the search
LONG = 1 << 9  # bytes of a list that is set aside; all that a request may have of shorter ones fit
PIECE = 1 << 16
_MOST_TRIES = 1 << 15  # strings and lists
_FARTHEST = 1 << 22  # bytes that one try may cover

_STRING_OR_LIST = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|\[', re.DOTALL)
_OPEN, _CLOSE, _COMMA = b"[],"


class LongList(NamedTuple):
    """Nothing has been checked yet but its brackets."""

    text: bytes
    start: int
    end: int

    def whole(self) -> bytes:
        return self.text[self.start : self.end]

    def shape(self, most: int) -> list[int] | None:
        """By its brackets and commas. None if it is ragged, or has over `most` dimensions."""
        codes = _codes(self.text)[self.start : self.end]
        skeleton = b"".join(_skeleton(codes[at : at + PIECE]) for at in range(0, len(codes), PIECE))
        start = skeleton[:most]
        rank, shape, expected = len(start) - len(start.lstrip(b"[")), list[int](), b""
        for depth in range(1, rank + 1):
            size = skeleton.find(b"]" * depth) + depth - (rank - depth)
            shape.insert(0, (size - 1) // (len(expected) + 1))
            expected = b"[%s%s]" % ((expected + b",") * (shape[0] - 1), expected)
        return shape if skeleton == expected else None

    def pieces(self) -> Iterator[bytes]:
        """Cut at commas. Each piece has the brackets that make it JSON of its own."""
        start, depth = self.start, 0
        while start < self.end:
            cut = self.text.find(b",", start + PIECE, self.end)
            piece = memoryview(self.text)[start : cut if cut >= 0 else self.end]
            opened, depth = depth, depth + count(piece, "[") - count(piece, "]")
            yield b"".join([b"[" * opened, piece, b"]" * depth])
            start += len(piece) + 1


def count(text: bytes | memoryview, letter: str) -> int:
    return int(np.count_nonzero(_codes(text) == ord(letter)))


def find(text: bytes, position: int = 0) -> Iterator[LongList]:
    return filter(None, islice(_tries(text, position), _MOST_TRIES))


def _tries(text: bytes, position: int) -> Iterator[LongList | None]:
    searched = 0  # in vain; one more level is worth a try, for a list of lists and objects
    while match := _STRING_OR_LIST.search(text, position, position + _FARTHEST):
        if match.end() == position + _FARTHEST:
            return
        start, position = match.span()
        end = 0
        if match[0] == b"[" and searched < 2 * len(text):
            end, closed = _numbers_end(text, start)
            if not (closed and _quotes_numbers_only(text, start, end)):
                searched, end = searched + end - start, 0
        position = max(position, end)
        yield LongList(text, start, end) if end - start > LONG else None


def _numbers_end(text: bytes, start: int) -> tuple[int, bool]:
    """Where the list at `start` closes, or else roughly where it is found to hold an object."""
    depth, size = 0, 256
    while len(codes := _codes(text)[start : start + size]):
        brackets = np.flatnonzero((codes == _OPEN) | (codes == _CLOSE))
        depths = depth + np.where(codes[brackets] == _OPEN, 1, -1).cumsum()
        closings = brackets[depths == 0]
        end = start + (int(closings[0]) + 1 if len(closings) else len(codes))
        if (foreign := text.find(b"{", start, end) >= 0) or len(closings):
            return end, not foreign
        start, depth, size = end, depths[-1] if len(depths) else depth, min(4 * size, 4 * PIECE)
    return start, False


def _quotes_numbers_only(text: bytes, start: int, end: int) -> bool:
    """Any other string could hold a bracket."""
    if text.find(b'"', start, end) < 0:
        return True
    lower = text[start:end].lower()
    words = sum(lower.count(word) for word in (b'"nan"', b'"infinity"', b'"-infinity"'))
    return count(lower, '"') == 2 * words


def _skeleton(codes: NDArray[np.uint8]) -> bytes:
    commas, brackets = codes == _COMMA, (codes == _OPEN) | (codes == _CLOSE)
    if not brackets.any():
        return b"," * int(np.count_nonzero(commas))
    return codes.compress(commas | brackets).tobytes()


def _codes(text: bytes | memoryview) -> NDArray[np.uint8]:
    return np.frombuffer(text, np.uint8)
