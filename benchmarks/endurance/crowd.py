"""Calls crowd.c."""

from __future__ import annotations

import ctypes
import tempfile
from urllib.parse import urlsplit

from benchmarks.c_library import library_beside
from tests.serving import Served

_MOST_LINES = 12_000  # Linux is slow to find a port once half of its 28,000 are taken
_MOST_BYTES = 1 << 30  # of waiting requests; at about twice that, Linux stalls all its sockets


class _Load(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("port", "file", "size", "clients", "most_lines")),
        *((name, ctypes.c_double) for name in ("rate", "onset", "seconds")),
    )


class Tally(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("sent", "useful", "refused", "unexpected", "lines")),
        *((name, ctypes.c_double) for name in ("first_useful", "last_useful", "slowest_refusal")),
    )


def crowd(
    served: Served, request: bytes, clients: int, rate: float, onset: float, seconds: float
) -> Tally:
    """`clients` keep asking, and others arrive at a `rate`, unless too many wait already."""
    run = library_beside(__file__).run
    run.restype = Tally
    port, lines = urlsplit(served.url).port, min(_MOST_LINES, _MOST_BYTES // len(request))
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(request)
        load = _Load(port, file.fileno(), len(request), clients, lines, rate, onset, seconds)
        tally: Tally = run(load)
    if tally.unexpected:
        raise SystemExit(f"{tally.unexpected} connections were cut, or got neither 200 nor 503")
    return tally
