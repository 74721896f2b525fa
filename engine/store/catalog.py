"""Which name holds which record, for one kind of record."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.shelf import Shelf
from gemmserve.engine.tensor import Tensor

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_BAD_PIN = "must end in @sha256: and the 64 digits of a digest, or no @"


def check_name(name: object, field: str = "name") -> str:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise invalid(
            field,
            "is not a valid name: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit",
        )
    return name


def check_reference(reference: object, field: str = "name") -> str:
    """For records that have no members: a name, and perhaps the digest that it must have."""
    name, at, pin = reference.partition("@") if isinstance(reference, str) else (reference, "", "")
    if at and not _DIGEST.fullmatch(pin.lower()):
        raise invalid(field, _BAD_PIN)
    return check_name(name, field) + at + pin


class Catalog:
    """Remembers the records that it has opened, so that serving them makes no call to the shelf."""

    def __init__(self, kind: str, shelf: Shelf, on_retire: Callable[[Record], None]) -> None:
        self.kind = kind
        self._shelf = shelf
        self._on_retire = on_retire
        self._open: dict[str, Record] = {}
        # Held while a name is opened or switched, so that no old record is remembered as current.
        self._lock = threading.RLock()

    def names(self) -> list[str]:
        return sorted(self._shelf.names())

    def get(self, name: str, field: str = "name") -> Record:
        if (record := self._open.get(check_name(name, field))) is not None:
            return record
        with self._lock:
            record = self._open.get(name) or self._shelf.read(name)
            if record is None:
                raise self._not_found(name, field)
            self._open[name] = record
            return record

    def resolve(self, reference: str, field: str) -> tuple[Record, str | None]:
        """The record and the member's key in `name`, `name/key`, or either with `@sha256:…`."""
        path, at, pin = reference.strip().partition("@")
        digest, slash, rest = pin.partition("/")  # the pin may also follow a group's name
        name, member, key = (path + slash + rest).partition("/")
        if at and not _DIGEST.fullmatch(digest := digest.lower()):
            raise invalid(field, _BAD_PIN)
        record = self.get(name, field)
        if at and record.digest != digest:
            message = f"{name} now has the digest {record.digest}; pin that, or upload it again"
            raise GemmserveError(message, "digest_mismatch", field)
        return record, key if member else None

    def put(self, name: str, tensors: Mapping[str, Tensor]) -> str:
        return self._shelf.write(check_name(name), tensors, self._switching(name))

    def delete(self, name: str) -> None:
        with self._switching(check_name(name)):
            if not self._shelf.remove(name):
                raise self._not_found(name, "name")

    def forget(self, record: Record) -> None:
        """Drops a record that proved stale or damaged, so that its name is read afresh."""
        with self._lock:
            if self._open.get(record.name) is record:
                with self._switching(record.name):
                    pass

    @contextmanager
    def _switching(self, name: str) -> Iterator[None]:
        old = None
        try:
            with self._lock:
                if (old := self._open.pop(name, None)) is not None:
                    old.hold()
                    old.current = False
                yield
        finally:
            if old is not None:
                self._on_retire(old)

    def _not_found(self, name: str, field: str) -> GemmserveError:
        return GemmserveError(
            f"there are no stored {self.kind} named {shorten(name)}; "
            f"upload with PUT /{self.kind}/{name}, or list them with GET /{self.kind}",
            "not_found",
            field,
        )
