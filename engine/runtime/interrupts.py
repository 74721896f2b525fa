"""Lets Ctrl-C end a long run.

Python raises `KeyboardInterrupt` on the main thread only, and not while that is inside a kernel.
So the main thread has another make a long run, and waits for it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

LONG = 0.02  # forecast seconds, beside which a hand-over between threads is nothing
# Seconds. A signal that comes just as a thread starts to wait is seen only once that wait ends.
_LONGEST_WAIT = 0.1

Result = TypeVar("Result")


def interruptibly(work: Callable[[], Result]) -> Result:
    """Does the work. If this is interrupted the work goes on, so the caller must stop it."""
    main = threading.main_thread()
    # Once the interpreter exits, the main thread counts as ended and executors take no work.
    if threading.current_thread() is not main or not main.is_alive():
        return work()
    finished = threading.Lock()
    finished.acquire()

    def work_and_tell() -> Result:
        try:
            return work()
        finally:
            finished.release()

    future = _executor().submit(work_and_tell)
    wait_for(finished)
    return future.result()


def wait_for(finished: threading.Lock) -> None:
    """A bare lock, since Ctrl-C in the wait of a future or an event can leave their locks held."""
    while not finished.acquire(timeout=_LONGEST_WAIT):
        pass


@cache
def _executor() -> ThreadPoolExecutor:
    """Always the same thread, which keeps its scratch memory from one run to the next."""
    return ThreadPoolExecutor(1, "gemmserve")


os.register_at_fork(after_in_child=_executor.cache_clear)
