"""Where the records of one kind are kept, and the simplest such place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from gemmserve.engine.store.record import Member, Record, tensor_digest
from gemmserve.engine.tensors.tensor import Tensor

Commit = AbstractContextManager[object]


class Shelf(Protocol):
    """A shelf that is out of reach raises `store_down`. It never passes for an empty one."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> Record | None: ...

    def changed(self, records: Sequence[Record]) -> list[Record]:
        """Those of its records whose names have since been replaced or removed."""

    def write(self, name: str, tensors: Mapping[str, Tensor], commit: Commit) -> str:
        """Replaces the name's contents, wholly or not at all, and returns their digest.

        It enters `commit` when the switch from old to new is made, and does nothing slow there.
        """

    def remove(self, name: str, commit: Commit) -> bool:
        """Whether there was anything to remove."""


class MemoryShelf:
    def __init__(self) -> None:
        self._members: dict[str, dict[str, Member]] = {}

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> Record | None:
        members = self._members.get(name)
        return Record(name, members) if members else None

    def changed(self, records: Sequence[Record]) -> list[Record]:
        return []  # nobody else can reach it

    def write(self, name: str, tensors: Mapping[str, Tensor], commit: Commit) -> str:
        members = {key: _snapshot(tensor) for key, tensor in tensors.items()}
        with commit:
            self._members[name] = members
        return Record(name, members).digest

    def remove(self, name: str, commit: Commit) -> bool:
        with commit:
            return self._members.pop(name, None) is not None


def _snapshot(tensor: Tensor) -> Member:
    data = tensor.data.copy()
    data.flags.writeable = False
    return Member(tensor.info, tensor_digest(data, tensor.info), lambda: data)
