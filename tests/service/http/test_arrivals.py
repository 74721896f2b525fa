"""A crowd's first requests give way to accepting, and so to a probe behind it."""

import asyncio
from functools import partial

from gemmserve.service.http.arrivals import PER_TURN, Arrivals


def test_the_line_creeps_while_connections_arrive_and_then_empties_in_order():
    async def turns():
        arrivals, begun, counts = Arrivals(), [], []
        for number in range(PER_TURN + 5):
            arrivals.join(partial(begun.append, number))
        for accepted in PER_TURN, PER_TURN, 0, 0:
            arrivals.accepted += accepted
            await asyncio.sleep(0)
            counts.append(len(begun))
        return begun, counts

    begun, counts = asyncio.run(turns())
    assert counts == [1, 2, PER_TURN + 2, PER_TURN + 5] and begun == sorted(begun)
