"""A cache that is bounded in bytes, and builds an entry once however many threads want it."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.store.record import Record
from gemmserve.kernels.backend import Prepared, Sized, WeightCache

# Entries take more memory than they count, so very many tiny ones would overrun the budget.
MAX_ENTRIES = 16_384

Entry = TypeVar("Entry", bound=Sized)


class OverBudgetError(MemoryError):
    """One entry needs more than the whole budget. The only argument is its bytes so far."""


@dataclass
class _Shared:
    """Prepared weights, kept while any entry uses them."""

    future: Future[Any] = field(default_factory=Future)
    nbytes: int = 0
    users: int = 0


class Pool(Generic[Entry]):
    """Keeps entries, such as compiled plans, and the prepared weights that they share.

    The least recently used entry goes first, and weights go with the last entry that uses them.
    Whoever holds an evicted entry can go on using it. Every method is thread-safe.
    """

    def __init__(
        self, budget: int, records_of: Callable[[Entry], Sequence[Record]] = lambda _: ()
    ) -> None:
        """`records_of` gives the stored contents that an entry was made from."""
        self._records_of = records_of
        self.budget = budget
        self.nbytes = 0
        self.hits = self.misses = self.evictions = 0
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[Entry, _Lease]] = OrderedDict()
        self._building: dict[Hashable, Future[Entry]] = {}
        self._shared: dict[Hashable, _Shared] = {}
        self._made_from: dict[Record, set[Hashable]] = {}

    @classmethod
    def unbounded(cls) -> Pool[Entry]:
        return cls(sys.maxsize)

    def __len__(self) -> int:
        return len(self._entries)

    def peek(self, key: Hashable) -> Entry | None:
        """The entry if it is here. This does not count as using it."""
        found = self._entries.get(key)
        return found[0] if found else None

    def find(self, key: Hashable) -> Entry | None:
        with self._lock:
            found = self._entries.get(key)
            if found is None:
                return None
            self._entries.move_to_end(key)
            self.hits += 1
            return found[0]

    def get(self, key: Hashable, build: Callable[[WeightCache], Entry]) -> Entry:
        with self._lock:
            if (entry := self.find(key)) is not None:
                return entry
            self.misses += 1
            theirs = self._building.get(key)
            if theirs is None:
                ours = self._building[key] = Future()
        if theirs is not None:
            return theirs.result()
        lease = _Lease(self)
        try:
            entry = build(lease)
            with self._lock:
                lease.own(entry.nbytes)
                self._keep(key, entry, lease)
                del self._building[key]
        except BaseException as error:
            with self._lock:
                lease.release()
                del self._building[key]
            ours.set_exception(_for_waiters(error))
            raise
        ours.set_result(entry)
        return entry

    def made_from(self, record: Record) -> list[Entry]:
        """The least recently used first."""
        with self._lock:
            if not (keys := self._made_from.get(record)):
                return []
            return [entry for key, (entry, _) in self._entries.items() if key in keys]

    def discard(self) -> None:
        with self._lock:
            for key in list(self._entries):
                self._remove(key)

    def retire(self, record: Record) -> None:
        """Drops what was made from a record that is no longer current."""
        with self._lock:
            for key in list(self._made_from.get(record, ())):
                self._remove(key)

    def evict_all(self) -> None:
        with self._lock:
            self.evictions += len(self._entries)
            self.discard()

    def _keep(self, key: Hashable, entry: Entry, lease: _Lease) -> None:
        self._entries[key] = entry, lease
        for record in self._records_of(entry):
            self._made_from.setdefault(record, set()).add(key)
        if not all(record.current for record in self._records_of(entry)):
            self._remove(key)  # it was retired while it was built
        self._evict()

    def _remove(self, key: Hashable) -> None:
        entry, lease = self._entries.pop(key)
        lease.release()
        for record in self._records_of(entry):
            self._made_from[record].remove(key)
            if not self._made_from[record]:
                del self._made_from[record]

    def _charge(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._evict()

    def _evict(self) -> None:
        while self._entries and (self.nbytes > self.budget or len(self) > MAX_ENTRIES):
            self._remove(next(iter(self._entries)))
            self.evictions += 1


class _Lease:
    """One entry's share of the pool, and the weight cache that it is built with."""

    def __init__(self, pool: Pool[Any]) -> None:
        self._pool = pool
        self._own_bytes = 0
        self._used: dict[Hashable, _Shared] = {}

    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        pool = self._pool
        with pool._lock:
            first = key not in pool._shared
            shared = pool._shared.setdefault(key, _Shared())
            if key not in self._used:
                self._used[key] = shared
                shared.users += 1
        if first:
            try:
                prepared = prepare()
                with pool._lock:
                    self._check(prepared.nbytes)
                    shared.nbytes = prepared.nbytes
                    pool._charge(prepared.nbytes)
                shared.future.set_result(prepared)
            except BaseException as error:
                shared.future.set_exception(_for_waiters(error))
                raise
        result: Prepared = shared.future.result()
        return result

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        # Weights that only buy speed may fill half of the budget, so that needed ones still fit.
        return key in self._pool._shared or self._pool.nbytes + nbytes <= self._pool.budget // 2

    def own(self, nbytes: int) -> None:
        self._check(nbytes)
        self._own_bytes = nbytes
        self._pool._charge(nbytes)

    def release(self) -> None:
        pool = self._pool
        pool.nbytes -= self._own_bytes
        for key, shared in self._used.items():
            shared.users -= 1
            if not shared.users:
                pool.nbytes -= pool._shared.pop(key).nbytes

    def _check(self, more: int) -> None:
        needed = more + sum(shared.nbytes for shared in self._used.values())
        if needed > self._pool.budget:
            raise OverBudgetError(needed)


def _for_waiters(error: BaseException) -> Exception:
    """Ctrl-C is for the thread that builds. It would end a worker and leave its job undone."""
    if isinstance(error, Exception):
        return error
    return GemmserveError("the thread that was preparing this was interrupted; retry", "overloaded")
