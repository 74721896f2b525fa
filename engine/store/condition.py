"""What a name must hold for a change to go ahead, as HTTP's If-Match and If-None-Match say it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gemmserve.engine.errors import GemmserveError, invalid

ANY = "*"
_TAG = re.compile(r'(W/)?"([^"]*)"|(\*|sha256:[0-9a-f]{64})', re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    """Each field holds digests, or ANY. None asks nothing."""

    match: frozenset[str] | None
    none_match: frozenset[str] | None

    def check(self, name: str, digest: str | None) -> None:
        """`digest` is that of the name's present contents, or None if it has none."""
        found = {ANY, digest} if digest is not None else set()
        has = f"has the digest {digest}" if digest else "is corrupt"
        if self.match is not None and not self.match & found:
            reason = f"{name} {has if found else 'does not exist'}, so it was not changed"
            raise GemmserveError(f"{reason}; read it again", "precondition_failed", "if_match")
        if self.none_match is not None and self.none_match & found:
            reason = f"{name} exists and {has}, so it was not changed; use another name"
            raise GemmserveError(reason, "precondition_failed", "if_none_match")


def read_condition(if_match: object = None, if_none_match: object = None) -> Condition | None:
    """Each is `*`, or digests with commas between them, bare or quoted as ETags are."""
    if if_match is None and if_none_match is None:
        return None
    # HTTP lets a weak tag forbid a change, but never allow one.
    return Condition(
        _read_tags(if_match, "if_match", weak=False),
        _read_tags(if_none_match, "if_none_match", weak=True),
    )


def _read_tags(text: object, field: str, weak: bool) -> frozenset[str] | None:
    if text is None:
        return None
    parts = text.split(",") if isinstance(text, str) else []
    tags = [tag for part in parts if (tag := _TAG.fullmatch(part.strip()))]
    if not tags or len(tags) < sum(bool(part.strip()) for part in parts):
        raise invalid(field, "must be *, or sha256: and the 64 digits of a digest")
    return frozenset((tag[2] or tag[3] or "").lower() for tag in tags if weak or not tag[1])
