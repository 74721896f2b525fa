"""Requests to classify or embed images: find the model, decode, run and answer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from gemmserve.engine.api.image_models import ImageWork, check_image_count
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.image_decoder import COPIES, measure
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work

Row = TypeVar("Row")
Answer = TypeVar("Answer")


async def run_images(
    pipeline: Pipeline,
    call: Call,
    prepare: Callable[[], ImageWork[Row]],
    files: Sequence[Bytes],
    row_size: Callable[[int], int],
    answer: Callable[[list[Row]], Answer],
) -> Answer:
    """`row_size` gives the bytes of an image's answer, from how many numbers the model gives it."""
    check_image_count(len(files))
    start = time.perf_counter()
    work = await call.offload(Work.PLAN, prepare)
    record, plan = work.smallest.record, work.smallest.plan
    preprocessing = work.smallest.preprocessing
    call.model, call.digest = record.name, record.digest
    needs = await call.offload(Work.IMAGES, partial(measure, files, preprocessing))
    text = len(files) * row_size(work.width)
    call.reserve(text + COPIES * min(len(files), work.at_once) * math.prod(preprocessing.shape))
    jobs = []
    for first in range(0, len(files), work.at_once):
        span = range(len(files))[first : first + work.at_once]
        pixels = await pipeline.images.pixels(call, files, needs, preprocessing, span)
        is_planned = len(span) == plan.rows
        make = partial(work.job, pixels)
        job = make() if is_planned else await call.offload(Work.PLAN, make, accepted=True)
        call.seconds[0] += time.perf_counter() - start
        await pipeline.run(call, job)
        jobs.append((job, len(span)))
        start = time.perf_counter()

    def encode() -> Answer:
        return answer([row for job, count in jobs for row in work.rows(job, count)])

    results = sum(job.plan.result_bytes for job, _ in jobs)
    return await pipeline.encode(call, encode, text + results)
