"""Pieces of work that share a trip to a thread keep their own outcomes."""

import asyncio
from contextlib import closing

from gemmserve.service.pipeline.threads import SharedTrips, Threads, Work


def test_a_failed_or_cancelled_piece_spoils_no_other():
    async def share():
        with closing(Threads(Work.QUERY, max_waiting=4)) as threads:
            trips = SharedTrips(threads)
            cancelled, *others = (trips.submit(lambda n=n: 6 // n) for n in (1, 0, 2))
            cancelled.cancel()
            outcomes = await asyncio.gather(*others, return_exceptions=True)
            return *outcomes, await trips.submit(lambda: "later")

    error, *results = asyncio.run(asyncio.wait_for(share(), 30))
    assert isinstance(error, ZeroDivisionError)
    assert results == [3, "later"]
