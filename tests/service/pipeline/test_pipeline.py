"""The pipeline by itself, as any transport uses it, and its cache of known forms."""

import asyncio
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.tensor_requests import Runnable, TensorRequests
from gemmserve.service.settings import ServerSettings
from gemmserve.service.wire import media, safetensors

W = np.arange(12, dtype=np.float32).reshape(4, 3)
ROW = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def pipeline(monkeypatch):
    # On a slow or busy machine, no job would be brief.
    monkeypatch.setattr("gemmserve.engine.runtime.manager._LONGEST_IN_PLACE", math.inf)
    monkeypatch.setattr("gemmserve.service.pipeline.jobs._MOST_IN_PLACE", math.inf)
    pipeline = Pipeline(ServerSettings(store=None, devices="cpu", threads=1))
    pipeline.core.weights.put("w", W)
    pipeline.core.weights.put("x", -W)
    yield pipeline
    pipeline.close()


def test_a_request_goes_through_the_stages_without_http(pipeline):
    async def request(call):
        pipeline.admit()
        job = await pipeline.decode(call, Gemm, lambda: {"a": ROW, "b": "w"})
        results = await pipeline.run(call, job)
        return await pipeline.encode(call, results["output"].data.tolist)

    (call := pipeline.begin()).label = "gemm"
    assert asyncio.run(request(call)) == (ROW @ W).tolist()
    assert (call.device, call.digest) == ("cpu", pipeline.core.weights.describe("w").digest)
    assert pipeline.budget.reserved > 0
    pipeline.count(call, 200)
    call.release()
    read, labels = pipeline.metrics.registry.get_sample_value, {"operator": "gemm", "stage": "run"}
    assert (read("gemmserve_request_seconds_count", labels), pipeline.budget.reserved) == (1, 0)


def test_jobs_that_arrive_together_run_as_one_and_each_gets_its_own_rows(pipeline):
    async def request(number):
        call = pipeline.begin()
        job = await pipeline.decode(call, Gemm, lambda: {"a": ROW * number, "b": "w"})
        assert_array_equal((await pipeline.run(call, job))["output"].data, ROW * number @ W)
        return job.executions

    async def crowd():
        await request(1)
        return await asyncio.gather(*map(request, range(4)))

    assert asyncio.run(crowd()) == [1 / 4] * 4


def test_a_known_form_is_not_decoded_again_but_sees_every_change(pipeline, monkeypatch):
    requests, decode, decoded = TensorRequests(pipeline), safetensors.decode_request, []
    monkeypatch.setattr(safetensors, "decode_request", lambda *a: decoded.append(1) or decode(*a))

    def product(a, b, cut=None):
        body = b"".join(safetensors.encode_request({"a": a, "b": b}, tensor_fields(Gemm)))[:cut]
        kind = media.SAFETENSORS
        reply = asyncio.run(requests.run(pipeline.begin(), Runnable(Gemm), body, kind, kind))
        return safetensors.decode_results(b"".join(reply.pieces))["output"].data

    for number in range(3):
        assert_array_equal(product(ROW * number, "w"), ROW * number @ W)
    assert len(decoded) == 1
    assert_array_equal(product(ROW, "x"), ROW @ -W)
    pipeline.core.weights.put("w", 2 * W)
    assert_array_equal(product(ROW, "w"), ROW @ W * 2)
    pipeline.core.weights.delete("x")
    for arguments, code in (((ROW, "w", -4), "unreadable"), ((ROW, "x"), "not_found")):
        with pytest.raises(GemmserveError) as caught:
            product(*arguments)
        assert caught.value.code == code
