"""One engine's view of a store that other replicas may be changing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.folder import Folder
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.shelf import MemoryShelf, Shelf
from gemmserve.engine.store.watch import Watch


class Place(Protocol):
    """A folder or a bucket."""

    @property
    def incoming(self) -> Path | None:
        """Where large uploads wait to be stored. None is the system's temporary folder."""

    def shelf(self, kind: str) -> Shelf: ...

    def check(self) -> None:
        """Raises `store_down` unless the store is there."""


class Store:
    def __init__(
        self, location: Path | str | None, refresh: float, on_retire: Callable[[Record], None]
    ) -> None:
        self._place = place = _open(location) if location else None
        self._watch = Watch(refresh, self._look)
        self.incoming = place.incoming if place else None
        self.catalogs = {
            kind: Catalog(
                kind, place.shelf(kind) if place else MemoryShelf(), self._watch, on_retire
            )
            for kind in ("weights", "models")
        }

    @property
    def problem(self) -> str | None:
        """Why it is down, if it is."""
        return self._watch.problem

    def start(self) -> None:
        if self._place:
            self._watch.start()

    def close(self) -> None:
        self._watch.close()

    def _look(self) -> None:
        assert self._place
        for catalog in self.catalogs.values():
            catalog.refresh()
        self._place.check()


def _open(location: Path | str) -> Place:
    if isinstance(location, Path):
        return Folder(location.expanduser())
    from gemmserve.engine.store.bucket import Bucket  # only those who use obstore pay to load it

    return Bucket(location)
