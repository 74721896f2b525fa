"""Records in memory, for an engine without a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.history import History
from gemmserve.engine.store.record import Member, Record, tensor_digest
from gemmserve.engine.store.storage import Commit
from gemmserve.engine.tensors.tensor import Tensor


class MemoryStorage:
    def __init__(self, keep: int | None) -> None:
        self._versions = _MemoryVersions()
        self._members = self._versions.current
        self.history = None if keep is None else History(self._versions, keep)

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> Record | None:
        return self._versions.open(name, None)

    def changed(self, records: Sequence[Record]) -> list[Record]:
        return [one for one in records if one.members is not self._members.get(one.name)]

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: Commit, condition: Condition | None
    ) -> str:
        members = {key: _snapshot(tensor) for key, tensor in tensors.items()}
        digest = Record(name, members).digest
        with commit:
            if condition:
                condition.check(name, self._versions.digest(name, None))
            if self.history:
                self.history.drop(name, self.history.before_replacing(name, digest))
            self._members[name] = members
        return digest

    def remove(self, name: str, commit: Commit, condition: Condition | None) -> bool:
        with commit:
            if condition and (old := self.read(name)):
                condition.check(name, old.digest)
            self._versions.copies.pop(name, None)
            return self._members.pop(name, None) is not None


class _MemoryVersions:
    def __init__(self) -> None:
        self.current: dict[str, dict[str, Member]] = {}
        self.copies: dict[str, dict[str, dict[str, Member]]] = {}

    def stamps(self, name: str) -> list[str]:
        return list(self.copies.get(name, ()))

    def digest(self, name: str, stamp: str | None) -> str | None:
        return record.digest if (record := self.open(name, stamp)) else None

    def copy(self, name: str, stamp: str) -> None:
        self.copies.setdefault(name, {})[stamp] = self.current[name]

    def open(self, name: str, stamp: str | None) -> Record | None:
        members = self.copies.get(name, {}).get(stamp) if stamp else self.current.get(name)
        return Record(name, members) if members else None

    def drop(self, name: str, stamp: str) -> None:
        del self.copies[name][stamp]


def _snapshot(tensor: Tensor) -> Member:
    data = tensor.data.copy()
    data.flags.writeable = False
    return Member(
        tensor.info, tensor_digest(data, tensor.info), load=lambda: data, map=lambda: data
    )
