"""One engine's view of a store that other replicas may be changing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Protocol

from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.folder import Folder
from gemmserve.engine.store.memory import MemoryStorage
from gemmserve.engine.store.monitor import Monitor
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.storage import Storage


class Location(Protocol):
    """A folder or a bucket."""

    @property
    def incoming(self) -> Path | None:
        """Where large uploads wait to be stored. None is the system's temporary folder."""

    def storage(self, kind: str, keep: int | None) -> Storage:
        """It keeps so many earlier contents of each name. With None, it has no history."""

    def check(self) -> None:
        """Raises `store_down` unless the store is there."""

    def check_writable(self) -> None:
        """Raises what an upload would, and stores nothing."""


class Store:
    def __init__(
        self,
        location: Path | str | None,
        refresh: float,
        keep: int,
        on_retire: Callable[[Record], None],
    ) -> None:
        self._location = opened = _open(location) if location else None
        self._monitor = Monitor(refresh, self._poll, self._check_writable)
        self.incoming = opened.incoming if opened else None
        self.catalogs: dict[str, Catalog] = {}
        for kind, kept in (("weights", None), ("models", keep)):
            storage = opened.storage(kind, kept) if opened else MemoryStorage(kept)
            self.catalogs[kind] = Catalog(kind, storage, self._monitor, on_retire)

    @property
    def problem(self) -> str | None:
        """Why it is down, if it is."""
        return self._monitor.problem

    @property
    def state(self) -> Literal["up", "read_only", "full", "down"]:
        """In all but `down`, it serves everything that it holds."""
        if self.problem:
            return "down"
        if error := self._monitor.write_problem:
            return "full" if error.code == "store_full" else "read_only"
        return "up"

    def start(self) -> None:
        if self._location:
            self._monitor.start()

    def close(self) -> None:
        self._monitor.close()

    def _poll(self) -> None:
        assert self._location
        for catalog in self.catalogs.values():
            catalog.refresh()
        self._location.check()

    def _check_writable(self) -> None:
        assert self._location
        self._location.check_writable()


def _open(location: Path | str) -> Location:
    if isinstance(location, Path):
        return Folder(location.expanduser())
    from gemmserve.engine.store.bucket import Bucket  # only those who use obstore pay to load it

    return Bucket(location)
