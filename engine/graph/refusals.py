"""Why a model cannot run. A reason that depends on a length states that length: see trials.py."""

from __future__ import annotations

from collections.abc import Iterable

from gemmserve.engine.errors import GemmserveError, shorten

_LISTED_AT_MOST = 500


def unsupported(reason: str) -> GemmserveError:
    """For what may be a valid model, but cannot run here."""
    return GemmserveError(reason, "unsupported", "model")


def malformed(reason: str) -> GemmserveError:
    return GemmserveError(reason, "invalid", "model")


def detached(error: GemmserveError) -> GemmserveError:
    """A copy to keep. The error itself holds on to all that the frames behind it held."""
    return GemmserveError(str(error), error.code, error.field)


def quoted(name: str) -> str:
    return f"'{shorten(name, 80)}'"


def combined(
    subject: str, faults: Iterable[tuple[str, GemmserveError]], field: str
) -> GemmserveError:
    """One error that names all the nodes at fault, given each one's label and error."""
    by_reason: dict[str, dict[str, None]] = {}
    codes = set()
    for label, error in faults:
        by_reason.setdefault(str(error), {})[label] = None
        codes.add(error.code)
    parts, room = [], _LISTED_AT_MOST
    for reason, labels in by_reason.items():
        if room > 0:
            parts.append(f"{', '.join(list(labels)[:room])}: {reason}")
        room -= len(labels)
    parts += [f"and {-room} more nodes"] * (room < 0)
    code = next((code for code in ("unsupported", "too_large") if code in codes), "invalid")
    return GemmserveError(f"{subject}. {'. '.join(parts)}", code, field)
