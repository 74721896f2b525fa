"""The stages of a request. A transport calls them in the order in which they stand here.

All of it runs on the event loop, which hands what would take long to threads.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.image_models import has_images
from gemmserve.engine.api.preload import Preload, read_names
from gemmserve.engine.compile.form import Form, Purpose, split
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.tensors.operands import lower_keys
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array
from gemmserve.service.pipeline.call import Call, overloaded
from gemmserve.service.pipeline.first_import import import_once, read_sources
from gemmserve.service.pipeline.image_decoder import ImageDecoder
from gemmserve.service.pipeline.jobs import Jobs
from gemmserve.service.pipeline.memory import Budget
from gemmserve.service.pipeline.metrics import Metrics
from gemmserve.service.pipeline.statistics import Statistics
from gemmserve.service.pipeline.threads import Threads, Work
from gemmserve.service.settings import ServerSettings
from gemmserve.service.wire.images import files_of

Encoded = TypeVar("Encoded")

_MOST_DIGESTS = 32  # more would not pass a proxy as a header
_LONGEST_RETRY_AFTER = 10  # seconds


class Pipeline:
    def __init__(self, settings: ServerSettings, core: Core | None = None) -> None:
        """Starts the devices, unless it is given a `core`. Either way, `close` closes them."""
        names, sources = read_names(settings.preload), read_sources(settings.model)
        self.settings = settings
        self.core = core or Core(settings)
        try:
            for name, source in sources.items():
                import_once(self.core, name, source)
        except BaseException:
            self.core.close()
            raise
        self.budget = Budget(settings.max_in_flight_size)
        self.threads = {kind: Threads(kind, settings.max_queue) for kind in Work}
        self.images = ImageDecoder(self.core.images, settings.max_queue)
        self.metrics = Metrics(self.core, self.budget)
        self.statistics = Statistics()
        self.is_draining: Callable[[], bool] = lambda: False  # a server puts its own here
        self._booked_until = 0.0  # when all that have been refused could have been served
        self._jobs = Jobs(self.core.manager)
        self._preload = Preload(self.core, [*names, *sources])

    def begin(self) -> Call:
        return Call(self.budget, self.threads)

    def admit(self) -> None:
        """Before a body that leads to a job is read: refuses it if no device's queue has room."""
        full = False
        for queue in self.core.manager.queues:
            if queue.device.up and not (full := len(queue) >= self.settings.max_queue):
                return
        if full:
            raise overloaded()

    def allocate(self, size: int) -> memoryview:
        """Room for a body. Zeroing it would block, and growing it would leave holes behind."""
        return self.core.manager.allocate(size).data

    async def decode(
        self,
        call: Call,
        operator: type[Operator],
        fields: Callable[[], Mapping[str, Any]],
        text: int = 0,
        binary: int = 0,
    ) -> Job:
        """The job for the fields that lie in so many bytes of text and of binary data."""
        start, plans = time.perf_counter(), self.core.plans

        def read() -> tuple[Form, list[Array | None]] | dict[str, Any]:
            if not has_images(operator, given := fields()):
                return split(operator, given, Purpose.RUN)
            return (given := lower_keys(given)) | {"images": files_of(given["images"])}

        if isinstance(found := await call.convert(read, text, binary), dict):
            job = await self.images.inference(call, found)
            call.seconds[0] += time.perf_counter() - start
            return job
        form, arrays = found
        plan = plans.find(form.key()) or await call.offload(Work.PLAN, lambda: plans.get(form))
        inputs = await call.convert(lambda: plan.feed(arrays), binary=text + binary)
        call.reserve(sum(array.nbytes for array in inputs if _is_a_copy(array)))
        call.seconds[0] += time.perf_counter() - start
        return Job(plan, inputs)

    async def run(self, call: Call, job: Job) -> dict[str, Tensor]:
        """A call may run several jobs. Their times add up."""
        call.reserve(job.plan.result_bytes)
        call.digest = ", ".join([*job.plan.digests.values()][:_MOST_DIGESTS])
        job.deadline = call.deadline
        try:
            await self._jobs.finish(call, job)
        finally:
            call.device = job.device
        results, seconds = job.results(), call.seconds
        call.kernel = job.kernel
        seconds[1] += job.queue
        seconds[2] += job.prepare
        seconds[3] += job.transfer
        seconds[4] += job.run
        return results

    async def encode(
        self, call: Call, answer: Callable[[], Encoded], text: int = 0, binary: int = 0
    ) -> Encoded:
        """Reserve the `text` before the job is run, so that finished work is never refused."""
        start = time.perf_counter()
        encoded = await call.convert(answer, text, binary, accepted=True)
        call.seconds[5] += time.perf_counter() - start
        return encoded

    def count(self, call: Call, status: int) -> None:
        """`status` is the `code` in the metrics. Once the answer is sent, `release` the call."""
        self.metrics.count(call, status)

    def retry_after(self, error: GemmserveError) -> int:
        """Seconds for a refused client to stay away.

        It comes after the work that is here, and after that of those who were turned away before.
        """
        queues = [queue for queue in self.core.manager.queues if queue.device.up]
        wait, count = min(((queue.wait, len(queue)) for queue in queues), default=(0.0, 0))
        if error.code == "overloaded" and count:
            now, each = time.monotonic(), wait / count
            wait = min(max(wait, self._booked_until - now), _LONGEST_RETRY_AFTER)
            self._booked_until = now + wait + each
        return min(max(math.ceil(wait), 1), _LONGEST_RETRY_AFTER)

    def why_unready(self) -> str | None:
        if self.is_draining():
            return "the server is shutting down"
        return self.core.why_unready() or self._preload.problem

    def close(self) -> None:
        """Stops what is still running. This blocks."""
        self._preload.close()
        self.core.close(timeout=0)
        for threads in self.threads.values():
            threads.close()


def _is_a_copy(array: Array) -> bool:
    """Whether it had to be converted, and so does not lie in the body."""
    return _is_a_copy(array.base) if isinstance(array.base, np.ndarray) else array.flags.owndata
