"""What a catalog needs of the place where its records are kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.history import History
from gemmserve.engine.store.record import Record
from gemmserve.engine.tensors.tensor import Tensor

# The catalog's part of a change, in which it stops serving the name's old record.
Commit = AbstractContextManager[object]


class Storage(Protocol):
    """Storage that is out of reach raises `store_down`. It never passes for empty."""

    history: History | None  # which its `write` and `remove` keep up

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
