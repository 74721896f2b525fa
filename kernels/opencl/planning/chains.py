"""Joins the launches of a transformer on a few rows into those of cl/chain.cl."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from gemmserve.kernels.buffers import UINT8, Array, Buffer
from gemmserve.kernels.opencl.runtime.launch import Launch, Live, LiveLaunch, Memory, Region
from gemmserve.kernels.opencl.source.modules import CHAIN_SLOTS, Module, chain_module
from gemmserve.kernels.opencl.source.records import argument_record, ceil_div, divisor, record
from gemmserve.kernels.opencl.source.tiles import Tuning
from gemmserve.kernels.program import Program

_MOST_ROWS = 64  # with twice as many, tiled products make up for their launches
_MOST_LINKS, _PRODUCT_ROWS = 24, 16  # as in chain.cl and few_rows.cl


class Kind(IntEnum):
    ROTATE = 0
    NORMALIZE = 1
    ATTEND = 2
    PRODUCT = 3


class Link(NamedTuple):
    kind: Kind
    record: ctypes.Structure
    buffers: Sequence[Memory | None]  # in the order in which chain.cl uses them
    rows: Buffer  # whose first axis has them
    tasks_each: int  # for each share of the rows, or in attention for each sequence
    ends: Buffer | None = None  # of attention's sequences


class Entry(NamedTuple):
    """As given to `ScheduleBuilder.add`."""

    launch: LiveLaunch
    like: Hashable = None
    link: Link | None = None


def takes(rows: int) -> bool:
    """Whether a step for that many rows should offer a link."""
    return rows <= _MOST_ROWS


def chained(
    entries: list[Entry],
    program: Program,
    tuning: Tuning,
    status: Region,
    upload: Callable[[Array], Memory | None],
) -> list[Entry]:
    """All chains share the rows, the sequences and the size of heads of the first attention."""
    model = next((e.link for e in entries if e.link and e.link.ends), None)
    if model is None or model.ends is None:
        return entries
    depth, ends = model.record.depth, model.ends
    module = chain_module(tuning, depth)

    def count(buffer: Buffer) -> Hashable:
        return buffer.shape[0], program.extents.get(buffer.memory)

    def fits(entry: Entry) -> bool:
        if (link := entry.link) is None or count(link.rows) != count(model.rows):
            return False
        return not link.ends or (count(link.ends) == count(ends) and link.record.depth == depth)

    joined: list[Entry] = []
    for can_join, group in groupby(entries, fits):
        run = list(group)
        if can_join and len(run) > 1:
            chains = _cut([entry.link for entry in run if entry.link])
            run = [Entry(_chain(module, one, model.rows, ends, status, upload)) for one in chains]
        joined += run
    return joined


def _cut(links: list[Link]) -> Iterator[list[Link]]:
    chain: list[Link] = []
    for link in links:
        if len(chain) == _MOST_LINKS or len(_slots([*chain, link])) > CHAIN_SLOTS:
            yield chain
            chain = []
        chain.append(link)
    yield chain


def _slots(links: list[Link]) -> dict[Hashable, Memory]:
    return {_place(memory): memory for link in links for memory in link.buffers if memory}


def _place(memory: Memory | None) -> Hashable:
    return memory.block if isinstance(memory, Region) else memory


def _chain(
    module: Module,
    links: list[Link],
    rows: Buffer,
    ends: Buffer,
    status: Region,
    upload: Callable[[Array], Memory | None],
) -> LiveLaunch:
    slots = _slots(links)
    numbers = {place: number for number, place in enumerate([None, *slots])}
    table = b"".join(
        record(
            "Link",
            kind=link.kind,
            slots=tuple(numbers[_place(memory)] for memory in link.buffers),
            tasks_each=divisor(link.tasks_each),
            **{type(link.record).__name__.lower(): link.record},
        )
        for link in links
    )
    buffers = [upload(np.frombuffer(table, UINT8)), status, *slots.values()]
    buffers += [None] * (CHAIN_SLOTS - len(slots))
    spare = [0] * (_MOST_LINKS - len(links))

    def launch(live: Live) -> Launch:
        count, sequences = live.part(rows, rows.shape[0]), live.part(ends, ends.size)
        product_rows = _PRODUCT_ROWS * ceil_div(count, 2 * _PRODUCT_ROWS)  # at most two shares
        shares = {Kind.ATTEND: sequences, Kind.PRODUCT: ceil_div(count, product_rows)}
        tasks = [
            link.tasks_each * (shares.get(link.kind) or ceil_div(count, link.record.rows_per_task))
            for link in links
        ]
        totals = tuple(accumulate(tasks + spare))
        sized = argument_record("chain", rows=count, product_rows=product_rows, ends=totals)
        return Launch(module, "chain", totals[-1], buffers, sized, items_each=module.threads)

    return launch
