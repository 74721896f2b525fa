"""The names of weights and models, and the digests that pin them. Clients check them too."""

from __future__ import annotations

import re

from gemmserve.engine.errors import invalid

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def check_name(name: object, field: str = "name") -> str:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        if isinstance(name, str) and (part := re.fullmatch(f"({NAME_PATTERN})([/@]).+", name)):
            what = "a member of a group" if part[2] == "/" else "a digest"
            cure = f"only a whole name, such as {part[1]}, can be used here"
            raise invalid(field, f"is not a valid name, since it points to {what}; {cure}")
        raise invalid(
            field,
            "is not a valid name: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit",
        )
    return name


def check_reference(reference: object, field: str = "name") -> str:
    """For records that have no members: a name, and perhaps the digest that it must have."""
    name, at, pin = reference.partition("@") if isinstance(reference, str) else (reference, "", "")
    if at:
        check_pin(pin, field)
    if isinstance(name, str) and "/" in name:
        cure = "use the whole name that it is stored under, not a hub id or a member"
        raise invalid(field, f"is not a valid name, since it has a /; {cure}")
    return check_name(name, field) + at + pin


def check_digest(digest: object) -> str:
    if not isinstance(digest, str) or not _DIGEST.fullmatch(digest := digest.strip().lower()):
        raise invalid("digest", "must be sha256: and the 64 digits of a digest")
    return digest


def check_pin(pin: str, field: str) -> str:
    """The digest that follows the @ of a reference, in lower case."""
    if not _DIGEST.fullmatch(digest := pin.lower()):
        raise invalid(field, "must end in @sha256: and the 64 digits of a digest, or no @")
    return digest
