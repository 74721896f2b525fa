"""Where the records of one kind are kept, and the simplest such place: memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.record import Member, Record, tensor_digest
from gemmserve.engine.tensors.tensor import Tensor

Commit = AbstractContextManager[object]


class Storage(Protocol):
    """Storage that is out of reach raises `store_down`. It never passes for empty."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> Record | None: ...

    def changed(self, records: Sequence[Record]) -> list[Record]:
        """Those of its records whose names have since been replaced or removed."""

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: Commit, condition: Condition | None
    ) -> str:
        """Replaces the name's contents, wholly or not at all, and returns their digest.

        It enters `commit` when the switch from old to new is made, and does nothing slow there.
        No process can change the name between the check of `condition` and the switch.
        """

    def remove(self, name: str, commit: Commit, condition: Condition | None) -> bool:
        """Whether there was anything to remove. If there was not, `condition` plays no part."""


class MemoryStorage:
    def __init__(self) -> None:
        self._members: dict[str, dict[str, Member]] = {}

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> Record | None:
        members = self._members.get(name)
        return Record(name, members) if members else None

    def changed(self, records: Sequence[Record]) -> list[Record]:
        return []  # nobody else can reach it

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: Commit, condition: Condition | None
    ) -> str:
        members = {key: _snapshot(tensor) for key, tensor in tensors.items()}
        with commit:
            if condition:
                old = self.read(name)
                condition.check(name, old.digest if old else None)
            self._members[name] = members
        return Record(name, members).digest

    def remove(self, name: str, commit: Commit, condition: Condition | None) -> bool:
        with commit:
            if condition and (old := self.read(name)):
                condition.check(name, old.digest)
            return self._members.pop(name, None) is not None


def _snapshot(tensor: Tensor) -> Member:
    data = tensor.data.copy()
    data.flags.writeable = False
    return Member(
        tensor.info, tensor_digest(data, tensor.info), load=lambda: data, map=lambda: data
    )
