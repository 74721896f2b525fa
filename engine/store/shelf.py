"""Where the records of one kind are kept, and the simplest such place."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from gemmserve.engine.store.record import Member, Record, tensor_digest
from gemmserve.engine.tensor import Tensor


class Shelf(Protocol):
    def names(self) -> list[str]: ...

    def read(self, name: str) -> Record | None: ...

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: AbstractContextManager[object]
    ) -> str:
        """Replaces the name's contents, wholly or not at all, and returns their digest.

        The switch from old to new, and nothing slow, is made inside `commit`.
        """

    def remove(self, name: str) -> bool:
        """Whether there was anything to remove."""


class MemoryShelf:
    def __init__(self) -> None:
        self._members: dict[str, dict[str, Member]] = {}

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> Record | None:
        members = self._members.get(name)
        return Record(name, members) if members else None

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: AbstractContextManager[object]
    ) -> str:
        members = {key: _snapshot(tensor) for key, tensor in tensors.items()}
        with commit:
            self._members[name] = members
        return Record(name, members).digest

    def remove(self, name: str) -> bool:
        return self._members.pop(name, None) is not None


def _snapshot(tensor: Tensor) -> Member:
    data = tensor.data.copy()
    data.flags.writeable = False
    return Member(tensor.info, tensor_digest(data, tensor.info), lambda: data)
