"""`--model [NAME=]SOURCE`: stores a model under a name that has none yet, and replaces nothing.

So a later start needs no network, and people's stored vectors go on matching new ones.
"""

from __future__ import annotations

import logging
import re
from pathlib import Path

from gemmserve.engine.api.core import Core
from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.images.stored import image_card_of
from gemmserve.engine.importers.download import HubId, hub_id_of
from gemmserve.engine.importers.sources import MODEL_SUFFIXES
from gemmserve.engine.store.names import NAME_PATTERN, check_name
from gemmserve.engine.store.record import Record
from gemmserve.engine.text.stored import card_of

_NAMED = re.compile(rf"\s*({NAME_PATTERN})\s*=\s*(.+)")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")

log = logging.getLogger("gemmserve")


def read_sources(given: tuple[str, ...]) -> dict[str, str]:
    """By name."""
    sources: dict[str, str] = {}
    for text in given:
        named = _NAMED.fullmatch(text)
        name, source = named.groups() if named else (default_name(text), text)
        if sources.setdefault(name, source) != source:
            raise invalid("--model", f"gives two models the name {name}; write NAME=SOURCE")
    return sources


def default_name(source: str) -> str:
    if hub_id := hub_id_of(source):
        name = hub_id.name.partition("/")[2]
    else:
        path = Path(source).expanduser().absolute()
        name = path.stem if path.suffix.lower() in MODEL_SUFFIXES else path.name
    try:
        return check_name(name)
    except GemmserveError:
        raise invalid("--model", f"cannot name {shorten(source)}; write NAME=SOURCE") from None


def import_once(core: Core, name: str, source: str) -> None:
    if (record := _stored(core, name)) is None:
        log.info("importing a model", extra={"model": name, "source": source})
        try:
            digest = core.models.put(name, source, if_none_match="*")
        except GemmserveError as error:
            if error.code != "precondition_failed":
                raise
            import_once(core, name, source)  # another replica was first
        else:
            log.info("a model was stored", extra={"model": name, "digest": digest})
        return
    if source == name and not Path(source).exists():  # the stored model itself is meant
        return
    card, wanted = card_of(record) or image_card_of(record), hub_id_of(source)
    held = HubId(card.source, card.revision) if card and card.source else None
    if _contradicts(held, wanted):
        cure = (
            f"use --model NAME={source}, or start without it and replace {name} by gemmserve push"
        )
        complaint = f"asks for {source}, but {name} holds {held or 'another model'}; {cure}"
        raise invalid("--model", complaint)
    # A folder may have been changed since, and a tag may name another commit.
    is_sure = wanted and (not wanted.revision or _COMMIT.fullmatch(wanted.revision))
    level = logging.INFO if is_sure else logging.WARNING
    message = "a stored model is kept, and its source is not read; gemmserve push replaces it"
    log.log(level, message, extra={"model": name, "source": str(held or source)})


def _stored(core: Core, name: str) -> Record | None:
    try:
        return core.catalogs["models"].get(name)
    except GemmserveError as error:
        if error.code != "not_found":
            raise
        return None


def _contradicts(held: HubId | None, wanted: HubId | None) -> bool:
    if held is None or wanted is None:
        return held != wanted
    commit = _COMMIT.fullmatch(wanted.revision or "")
    is_other_commit = commit is not None and not (held.revision or "").startswith(commit[0])
    return is_other_commit or held.name.lower() != wanted.name.lower()
