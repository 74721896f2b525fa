"""Runs a case on a backend, and compares each output with the reference."""

import ctypes
import mmap
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest

from gemmserve.kernels.buffers import Buffer, Constant
from gemmserve.kernels.reference import evaluate

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array, at_end=True):
    """A read-only copy beside a page that faults when touched, so that a stray read crashes."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + (room - array.nbytes if at_end else 0)
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    assert _mprotect(block.ctypes.data, block.size, 0) == 0
    assert _mprotect(block.ctypes.data + page, room, mmap.PROT_READ) == 0
    return copy


def with_guards(part, at_end):
    """A program, or a part of one, whose constants and parameter arrays are guarded."""
    if isinstance(part, np.ndarray):
        return guarded(part, at_end)
    if isinstance(part, Constant):
        return replace(part, source=lambda: guarded(part.source(), at_end))
    if isinstance(part, tuple):
        return tuple(with_guards(item, at_end) for item in part)
    if is_dataclass(part) and not isinstance(part, Buffer):
        items = {field.name: getattr(part, field.name) for field in fields(part)}
        return replace(part, **{name: with_guards(item, at_end) for name, item in items.items()})
    return part


class Cache(dict):
    """A `WeightCache` that never evicts."""

    def __init__(self, roomy=True):
        self.roomy = roomy

    def get(self, key, prepare):
        if key not in self:
            self[key] = prepare()
        return self[key]

    def has_room(self, key, nbytes):
        return self.roomy


def compile_or_skip(backend, program, cache=None):
    if refusal := backend.refusal(program):
        pytest.skip(refusal)
    return backend.compile(program, Cache() if cache is None else cache)


def describe(part):
    """A step in one line, without the contents of its arrays."""
    if isinstance(part, Buffer | np.ndarray):
        return f"{'constant ' * isinstance(part, Constant)}{part.dtype}{list(part.shape)}"
    if isinstance(part, tuple):
        return f"({', '.join(map(describe, part))})"
    if is_dataclass(part):
        items = (
            f"{name}={describe(item)}" for name, item in vars(part).items() if item is not None
        )
        return f"{type(part).__name__}({', '.join(items)})"
    return getattr(part, "name", repr(part))


def differing_bits(got, expected):
    bits = f"u{got.itemsize}"
    return got.view(bits) != expected.view(bits)


class Expectation:
    """The reference's results for a case, computed once for all backends."""

    def __init__(self, case):
        self.case = case
        self.load = evaluate(case.program, case.inputs)

    def check(self, outputs, kernels):
        program = self.case.program
        writers = {
            buffer.memory: (step, kernel)
            for step, kernel in zip(program.steps, kernels, strict=True)
            for buffer in step.writes
        }
        for buffer, got in zip(program.outputs, outputs, strict=True):
            (step, kernel), expected = writers[buffer.memory], self.load(buffer)
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if (wrong := differing_bits(got, expected)).any():
                pytest.fail(
                    f"{self.case.name} by {kernel}: {wrong.sum()} of {wrong.size} values differ\n"
                    f"at       {np.argwhere(wrong)[:6].tolist()}\n"
                    f"got      {got[wrong][:6].tolist()}\n"
                    f"expected {expected[wrong][:6].tolist()}\n{describe(step)}",
                    pytrace=False,
                )
