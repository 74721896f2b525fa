"""Turns a request's image files into pixels, on threads and within the budget of memory."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gemmserve.engine.api.image_models import ImageModels
from gemmserve.engine.errors import invalid, too_late
from gemmserve.engine.images.card import Preprocessing
from gemmserve.engine.images.decoding import largest_copy, memory_for, open_image, read_pixels
from gemmserve.engine.images.requests import MOST_REQUEST_PIXELS
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import Array
from gemmserve.service.pipeline.call import Call, overloaded
from gemmserve.service.pipeline.threads import THREADS, Work

COPIES = 2  # of a job's pixels: one by one, and stacked


def measure(files: Sequence[Bytes], preprocessing: Preprocessing) -> list[int]:
    """The memory that each takes to decode. It reads their headers, and raises what they show."""
    needs, pixels = [], 0
    for index, file in enumerate(files):
        image = open_image(file, field := f"images.{index}")
        needs.append(len(file) + memory_for(image, preprocessing))
        pixels += largest_copy(image, preprocessing, field)
    if pixels > MOST_REQUEST_PIXELS:
        complaint = f"comes to {pixels} pixels, over the limit of {MOST_REQUEST_PIXELS}"
        raise invalid("images", f"{complaint}; send less at once", "too_large")
    return needs


class ImageDecoder:
    """Requests take turns image by image. Only the event loop calls it.

    A photo takes dozens of times the memory of its file, so that is claimed only for its turn.
    """

    def __init__(self, models: ImageModels, max_waiting: int) -> None:
        self._models = models
        self._turns = asyncio.Semaphore(THREADS[Work.IMAGES])
        self._room = THREADS[Work.IMAGES] + max_waiting

    async def inference(self, call: Call, fields: Mapping[str, Any]) -> Job:
        """For the fields of `Infer`, whose `images` are files."""
        files: list[Bytes] = fields["images"]
        inference = await call.offload(Work.PLAN, partial(self._models.infer, fields, len(files)))
        needs = await call.offload(Work.IMAGES, partial(measure, files, inference.preprocessing))
        call.reserve(size := COPIES * sum(info.nbytes for info in inference.plan.inputs))
        pixels = await self.pixels(call, files, needs, inference.preprocessing, range(len(files)))
        return await call.convert(lambda: inference.job(pixels), binary=size, accepted=True)

    async def pixels(
        self,
        call: Call,
        files: Sequence[Bytes],
        needs: Sequence[int],
        preprocessing: Preprocessing,
        span: range,
    ) -> list[Array]:
        """Of the files in `span`. `needs` is what `measure` gave."""
        if not span.start and self._room <= 0:
            raise overloaded()
        self._room -= 1
        try:
            found = []
            for index in span:
                work = partial(read_pixels, files[index], preprocessing, f"images.{index}")
                async with self._turns:
                    if time.perf_counter() > call.deadline:
                        raise too_late()
                    with call.holding(needs[index]):
                        found.append(await call.offload(Work.IMAGES, work, accepted=True))
            return found
        finally:
            self._room += 1
