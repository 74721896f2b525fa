"""Digests as ETags, and the conditions that requests put on them."""

from __future__ import annotations

from collections.abc import Callable

from gemmserve.engine.store.catalog import Catalog
from gemmserve.engine.store.condition import ANY, Condition, read_condition
from gemmserve.engine.store.record import Record
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire.reply import Reply


def condition_of(exchange: Exchange) -> Condition | None:
    """A header that is empty is refused. To pass over it would leave the change unguarded."""
    given = (exchange.fields.get(name) for name in (b"if-match", b"if-none-match"))
    return read_condition(*(None if text is None else text.decode("latin-1") for text in given))


def tagged(reply: Reply, digest: str) -> Reply:
    reply.raw_headers.append((b"etag", f'"{digest}"'.encode()))
    return reply


async def get(
    exchange: Exchange,
    catalog: Catalog,
    name: str,
    answer: Callable[[str], Reply],
    copies: int = 0,
    work: Work = Work.STORE,
) -> Reply:
    """The answer to a GET, with the ETag of the very contents that `answer` read.

    That runs on a thread, and holds so many `copies` of them.
    """
    call, condition = exchange.call, condition_of(exchange)
    while True:
        record, key = await call.offload(Work.STORE, lambda: catalog.resolve(name, "name"))
        if condition and _is_unchanged(record, condition):
            reply = Reply([], "", 304)
            reply.raw_headers.clear()  # they would describe the contents that it stands for
            return tagged(reply, record.digest)
        member = record.members.get(key) if key else None
        call.reserve_at_most(copies * (member.info.nbytes if member else record.nbytes))
        reply = await call.offload(work, lambda: answer(name))
        if record.current:
            return tagged(reply, record.digest)


def _is_unchanged(record: Record, condition: Condition) -> bool:
    Condition(condition.match, None).check(record.name, record.digest)
    return not {ANY, record.digest}.isdisjoint(condition.none_match or ())
