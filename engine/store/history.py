"""What a name held before it was replaced.

A name's file is copied aside just before another takes its place. There is no index: each copy
states its digest, and its stamp tells its age. So a writer may be killed at any point. At worst it
leaves a copy of what is still current, or the copies of a deleted name. Neither is ever listed, and
the next change of that name removes them.
"""

from __future__ import annotations

import logging
import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import Record

_STAMP = re.compile(r"([0-7]\d{18})-[0-9a-f]{8}")  # nanoseconds since 1970, and a random part

log = logging.getLogger("gemmserve")


@dataclass(frozen=True)
class ModelVersion:
    digest: str  # empty if the current file is corrupt
    replaced: datetime | None  # None for the current one


def previous_digest(name: str, history: list[ModelVersion]) -> str:
    if len(history) < 2:
        message = f"{name} has no earlier model to return to, since none was replaced or kept"
        raise GemmserveError(message, "not_found", "digest")
    return history[1].digest


class Versions(Protocol):
    """A storage's files: the current one of each name, and its copies by their stamps."""

    def stamps(self, name: str) -> list[str]: ...

    def digest(self, name: str, stamp: str | None) -> str | None:
        """Of a copy, or of the current file. None if it is missing, and empty if it is corrupt."""

    def copy(self, name: str, stamp: str) -> None:
        """Copies the current file, wholly or not at all, so that the copy survives a crash."""

    def open(self, name: str, stamp: str) -> Record | None: ...

    def drop(self, name: str, stamp: str) -> None: ...


class History:
    def __init__(self, versions: Versions, keep: int) -> None:
        self._versions = versions
        self._keep = keep

    def of(self, name: str) -> list[ModelVersion]:
        """The current one, then the latest first. It is empty if there is no such name."""
        if (current := self._versions.digest(name, None)) is None:
            return []
        earlier = self._earlier(name, self._stamps(name), current).items()
        return [ModelVersion(current, None), *(ModelVersion(d, _time(s)) for d, s in earlier)]

    def open(self, name: str, digest: str) -> Record | None:
        stamp = self._earlier(name, self._stamps(name), "").get(digest)
        return self._versions.open(name, stamp) if stamp else None

    def before_replacing(self, name: str, new: str) -> list[str]:
        """Keeps what the name holds. Returns the stamps to `drop` once it holds the digest `new`.

        They are chosen now, so that they include no copy that the next writer makes.
        """
        if (old := self._versions.digest(name, None)) == new:
            return []
        stamps = self._stamps(name)
        if old is None:  # a new name must not inherit those of a deleted one
            for stamp in stamps:
                self._versions.drop(name, stamp)
            return []
        if old and self._keep and not (stamps and self._versions.digest(name, stamps[0]) == old):
            # Another writer's clock may be ahead of ours.
            now = max(time.time_ns(), int(stamps[0][:19]) + 1 if stamps else 0)
            stamps.insert(0, f"{now:019}-{secrets.token_hex(4)}")
            self._versions.copy(name, stamps[0])
        kept = [*self._earlier(name, stamps, new).values()][: self._keep]
        return [stamp for stamp in stamps if stamp not in kept]

    def drop(self, name: str, stamps: list[str]) -> None:
        """The change has been made, so a failure here must not be taken for its failure."""
        try:
            for stamp in stamps:
                self._versions.drop(name, stamp)
        except GemmserveError as error:
            log.warning(
                "an earlier model was not removed", extra={"of": name, "problem": str(error)}
            )

    def clear(self, name: str) -> None:
        """The oldest first. If this is cut short, a rollback must not skip to an older model."""
        for stamp in reversed(self._stamps(name)):
            self._versions.drop(name, stamp)

    def _stamps(self, name: str) -> list[str]:
        return sorted(filter(_STAMP.fullmatch, self._versions.stamps(name)), reverse=True)

    def _earlier(self, name: str, stamps: list[str], current: str) -> dict[str, str]:
        """The latest stamp of each digest but the current one."""
        found: dict[str, str] = {}
        for stamp in stamps:
            if (digest := self._versions.digest(name, stamp)) and digest != current:
                found.setdefault(digest, stamp)
        return found


def _time(stamp: str) -> datetime:
    return datetime.fromtimestamp(int(stamp[:19]) // 10**9, UTC)
