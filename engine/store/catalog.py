"""Which name holds which record, for one kind of record."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.history import ModelVersion
from gemmserve.engine.store.monitor import Monitor
from gemmserve.engine.store.names import check_name, check_pin
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.storage import Storage
from gemmserve.engine.store.succession import Successions, Warmer
from gemmserve.engine.tensors.tensor import Tensor

_READS = 3  # of a name that changes during each


class Catalog:
    """Remembers the records that it has opened, so that serving them makes no call to the storage.

    It does not remember that a name was missing, so one that another process adds is found at once.
    """

    def __init__(
        self, kind: str, storage: Storage, monitor: Monitor, on_retire: Callable[[Record], None]
    ) -> None:
        self.kind = kind
        self._storage = storage
        self._monitor = monitor
        self._on_retire = on_retire
        self.warmer: Warmer | None = None
        self._successions = Successions(self._warm_successor, self.forget)
        self._open: dict[str, Record] = {}
        # Those that pins have asked for. They are dropped with the open record of their name.
        self._earlier: dict[Record, list[Record]] = {}
        self._lock = threading.Lock()  # never held during a call to the storage
        self._name_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def names(self) -> list[str]:
        with self._monitor.reading():
            return sorted(self._storage.names())

    def get(self, name: str, field: str = "name") -> Record:
        if (record := self._open.get(check_name(name, field))) is not None:
            return record
        with self._monitor.reading(), self._lock_of(name):
            record = self._open.get(name) or self._read(name)
            if record is None:
                raise self._not_found(name, field)
            with self._lock:
                self._open[name] = record
            return record

    def peek(self, name: str) -> Record | None:
        """The name's record, if it is open."""
        return self._open.get(name)

    def resolve(self, reference: str, field: str) -> tuple[Record, str | None]:
        """The record and the member's key in `name`, `name/key`, or either with `@sha256:…`."""
        path, at, pin = reference.strip().partition("@")
        digest, slash, rest = pin.partition("/")  # the pin may also follow a group's name
        name, member, key = (path + slash + rest).partition("/")
        if at:
            digest = check_pin(digest, field)
        record = self.get(name, field)
        if at and record.digest != digest:
            record = self._pinned(record, digest, field)
        return record, key if member else None

    def put(
        self, name: str, tensors: Mapping[str, Tensor], condition: Condition | None = None
    ) -> str:
        """It returns when the new contents are those that this process serves."""
        with self._changing(check_name(name), guarded=condition is not None):
            commit = self._switching(name, has_successor=True)
            digest = self._storage.write(name, tensors, commit, condition)
        # Twice: the first may only end the warming of a replacement that came before ours.
        for _ in range(2):
            if record := self._open.get(name):
                try:
                    self._forget_changed([record])
                except GemmserveError:
                    self.forget(record)
        return digest

    def delete(self, name: str, condition: Condition | None = None) -> None:
        with self._changing(check_name(name)):
            if not self._storage.remove(name, self._switching(name), condition):
                raise self._not_found(name, "name")

    def refresh(self) -> None:
        """Lets go of the records that other processes have replaced or deleted."""
        with self._lock:
            records = list(self._open.values())
        if records:
            self._forget_changed(records, wait=False)

    def history(self, name: str) -> list[ModelVersion]:
        assert self._storage.history
        with self._monitor.reading():
            if versions := self._storage.history.of(check_name(name)):
                return versions
        raise self._not_found(name, "name")

    def earlier(self, name: str, digest: str) -> Record | None:
        """A record that nothing serves. This works even if the current file is corrupt."""
        assert self._storage.history
        with self._monitor.reading():
            return self._storage.history.open(name, digest)

    def forget(self, record: Record, successor: Record | None = None) -> None:
        """Drops a record that proved stale or damaged, so that its name is read afresh."""
        name = record.name
        with self._lock:
            if (now := self._open.get(name)) is record:
                dropped = [record, *self._earlier.pop(record, ())]
                del self._open[name]
                if successor:
                    self._open[name] = successor
            elif now and record in self._earlier.get(now, ()):
                self._earlier[now].remove(record)
                dropped = [record]
            else:
                dropped = [successor] if successor else []  # which has come too late
            for one in dropped:
                one.current = False
        for one in dropped:
            self._on_retire(one)

    def _pinned(self, record: Record, pin: str, field: str) -> Record:
        for known in (record, *self._earlier.get(record, ())):
            with suppress(GemmserveError):  # its file may be gone, if it has been replaced
                if self._matches(known, pin):
                    return known
        with self._monitor.reading():  # the caller may know of a change before we do
            self._forget_changed([record])
        if self._matches(record := self.get(record.name, field), pin):
            return record
        if self._storage.history and (found := self._find_earlier(record, pin)):
            return found
        cure = "pin that, or upload it again"
        message = f"{record.name} now has the digest {record.digest}; {cure}"
        raise GemmserveError(message, "digest_mismatch", field)

    def _find_earlier(self, current: Record, pin: str) -> Record | None:
        """A pin that is no listed digest may be a file's checksum, which only the file tells."""
        digests = [one.digest for one in self.history(current.name) if one.digest]
        for digest in [pin] if pin in digests else digests[1:]:
            if (found := self._open_earlier(current, digest)) and self._matches(found, pin):
                return found
        return None

    def _open_earlier(self, current: Record, digest: str) -> Record | None:
        with self._lock_of(f"{current.name}@{digest}"):
            for known in self._earlier.get(current, []).copy():
                if known.digest == digest:
                    return known
            if found := self.earlier(current.name, digest):
                with self._lock:
                    found.current = current.current  # if not, it serves this request at most
                    if current.current:
                        self._earlier.setdefault(current, []).append(found)
            return found

    def _matches(self, record: Record, pin: str) -> bool:
        return pin == record.digest or (self.kind == "models" and pin == record.file_digest)

    def _forget_changed(self, records: Sequence[Record], wait: bool = True) -> None:
        for record in self._storage.changed(records):
            self._replace(record, wait)

    def _replace(self, old: Record, wait: bool) -> None:
        if self._is_in_use(old):
            self._successions.begin(old, wait)
        else:
            self.forget(old)

    def _is_in_use(self, record: Record) -> bool:
        return self.warmer is not None and self.warmer.is_in_use(record)

    def _warm_successor(self, old: Record) -> None:
        assert self.warmer
        if old.current and (new := self._read(old.name)):
            try:
                self.warmer.warm(old, new)
            finally:
                self.forget(old, new)

    def _read(self, name: str) -> Record | None:
        for _ in range(_READS):
            start, record = time.monotonic(), self._storage.read(name)
            # It may be replaced during a long download, while the monitor does not know of it.
            quick = time.monotonic() - start < self._monitor.period
            if record is None or quick or not self._storage.changed([record]):
                return record
        raise GemmserveError(f"{name} is replaced faster than it can be read; retry", "replaced")

    def _lock_of(self, name: str) -> threading.Lock:
        """Held while a name is opened or switched, so that no old record is kept as current."""
        with self._lock:
            return self._name_locks.setdefault(name, threading.Lock())

    @contextmanager
    def _changing(self, name: str, guarded: bool = False) -> Iterator[None]:
        """Whoever is told that another process was first must then be able to read what it left."""
        try:
            with self._monitor.writing():
                yield
        except GemmserveError as error:
            if error.code in ("not_found", "precondition_failed") and (old := self._open.get(name)):
                self._forget_changed([old])
            elif error.code == "store_down" and guarded and (old := self._open.get(name)):
                with suppress(GemmserveError):  # the change may have been made all the same
                    self._forget_changed([old])
            raise

    @contextmanager
    def _switching(self, name: str, has_successor: bool = False) -> Iterator[None]:
        """The old record goes on serving if the switch fails, or while its successor is warmed."""
        with self._lock_of(name):
            if (old := self._open.get(name)) is not None:
                old.hold()
            yield
            if old is not None and not (has_successor and self._is_in_use(old)):
                self.forget(old)

    def _not_found(self, name: str, field: str) -> GemmserveError:
        cure = f"see gemmserve list or GET /{self.kind}, or upload with PUT /{self.kind}/{name}"
        if name.lower().endswith(".npy"):
            cure = f"to send a file, put @ before its name, as in curl -F {field}=@{name}"
        return GemmserveError(
            f"there are no stored {self.kind} named {shorten(name)}; {cure}",
            "not_found",
            field,
        )
