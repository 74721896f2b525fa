"""The life of a request that computes: bytes → fields → plan → job → tensors → bytes.

The event loop does what takes less than handing it to a thread, and threads do the rest.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gemmserve.engine.api.core import Core
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import Operator, tensor_fields
from gemmserve.engine.errors import invalid
from gemmserve.engine.runtime.job import Job
from gemmserve.engine.runtime.queue import QueueFullError
from gemmserve.engine.tensors.safetensors import Bytes, header_end
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array
from gemmserve.service.admission import Lane
from gemmserve.service.exchange import Exchange
from gemmserve.service.known_forms import LONGEST_HEADER, KnownForm, KnownForms
from gemmserve.service.metrics import STAGES, Metrics
from gemmserve.service.reply import JOINED_AT_MOST, Reply, json_reply
from gemmserve.service.settings import ServerSettings
from gemmserve.service.wire import answers, json, media, multipart, safetensors

Result = TypeVar("Result")

_TEXT_IN_PLACE = 1 << 18  # bytes of JSON that the event loop reads or writes itself
_BINARY_IN_PLACE = 1 << 22
_BULK = 16  # times those sizes
_BATCH_IN_PLACE = 0.008  # seconds that its jobs would take one by one
_WATCH_AFTER = 0.01  # seconds before it pays to watch for a client that has left
_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()


@dataclass(frozen=True)
class Endpoint:
    """What a route runs."""

    operator: type[Operator]
    fixed: Mapping[str, str] = field(default_factory=dict)  # fields that come from its path
    group: str | None = None  # the field that its results stand under


class Compute:
    def __init__(self, core: Core, settings: ServerSettings, metrics: Metrics) -> None:
        self._core = core
        self._metrics = metrics
        self._json_limit = min("max_json_size", "max_request_size", key=vars(settings).__getitem__)
        self._known = KnownForms()
        self._gathered: list[Job] = []

    async def run(self, exchange: Exchange, endpoint: Endpoint) -> Reply:
        """A request in any of our encodings."""
        exchange.label = endpoint.operator.name
        _refuse_query(exchange)
        encoding, wanted = media.formats(
            exchange.header(b"content-type"), exchange.header(b"accept")
        )
        body = await self.read(exchange, encoding)
        start, known = time.perf_counter(), None
        if encoding == media.SAFETENSORS:
            known = self._known.find(exchange.scope["path"], body)
            recalled = known.job(self._core.planner, body) if known else None
            job = recalled or await self._learn(exchange, endpoint, body)
        else:
            job = await self.decode(
                exchange,
                endpoint.operator,
                lambda: _fields(exchange, endpoint, encoding, body),
                len(body),
                encoding,
            )
        reply = await self.execute(
            exchange,
            job,
            start,
            wanted,
            lambda results: answers.answer(results, wanted, endpoint.group, job.plan.memo),
        )
        if known and not job.queue and reply.size <= JOINED_AT_MOST:
            exchange.repeat = partial(self._repeat, known, wanted, endpoint.group)
        return reply

    async def _repeat(
        self, known: KnownForm, wanted: str, group: str | None, body: bytes
    ) -> tuple[Reply, str] | None:
        """A small request's reply and device, if it can still be run without waiting."""
        start = time.perf_counter()
        job = known.job(self._core.planner, body)
        if job is None or not self._core.manager.is_brief(job):
            return None
        decoded = time.perf_counter()
        await self._run_with_others(job)
        if not job.done:
            return None
        finished = time.perf_counter()
        reply = answers.answer(job.results(), wanted, group, job.plan.memo)
        self._report(reply, job, decoded - start, time.perf_counter() - finished)
        return reply, job.device

    async def validate(self, exchange: Exchange, endpoint: Endpoint) -> Reply:
        _refuse_query(exchange)
        encoding, _ = media.formats(exchange.header(b"content-type"), "")
        body = await self.read(exchange, encoding)
        results = await exchange.offload(
            Lane.PLAN if len(body) <= _TEXT_IN_PLACE else Lane.BULK,
            lambda: self._core.validate(
                endpoint.operator, _fields(exchange, endpoint, encoding, body)
            ),
        )
        described = answers.describe(results)
        return json_reply({endpoint.group: described} if endpoint.group else described)

    async def read(self, exchange: Exchange, encoding: str) -> Bytes:
        if encoding == media.JSON:
            return await exchange.read(self._json_limit, json.GROWTH)
        return await exchange.read(growth=multipart.GROWTH if encoding == media.MULTIPART else 1)

    async def decode(
        self,
        exchange: Exchange,
        operator: type[Operator],
        fields: Callable[[], Mapping[str, Any]],
        size: int,
        encoding: str,
    ) -> Job:
        """The job for the fields that are in a body of this size and encoding."""
        planner = self._core.planner
        form, arrays = await _sized(
            exchange, size, encoding, lambda: split(operator, fields(), Purpose.RUN)
        )
        plan = planner.find(form.key()) or await exchange.offload(
            Lane.PLAN, lambda: planner.plan(form)
        )
        inputs = await _sized(exchange, size, media.BINARY, lambda: plan.feed(arrays))
        exchange.reserve(sum(array.nbytes for array in inputs if _is_a_copy(array)))
        return Job(plan, inputs)

    async def execute(
        self,
        exchange: Exchange,
        job: Job,
        start: float,
        wanted: str,
        encode: Callable[[dict[str, Tensor]], Reply],
    ) -> Reply:
        """Runs a job whose decoding began at `start`, and encodes its results as `wanted`."""
        size = answers.answer_size(job.plan.results, wanted)
        exchange.reserve(size)
        job.deadline = exchange.deadline()
        decoded = time.perf_counter()
        try:
            await self._finish(exchange, job)
        except QueueFullError as refusal:
            exchange.admission.remember(*exchange.looks(), refusal.queue, refusal.cost)
            raise
        finally:
            exchange.device = job.device
        finished, results = time.perf_counter(), job.results()
        reply = await _sized(exchange, size, wanted, lambda: encode(results), accepted=True)
        self._report(reply, job, decoded - start, time.perf_counter() - finished)
        return reply

    def _report(self, reply: Reply, job: Job, decoding: float, encoding: float) -> None:
        seconds = (decoding, job.queue, job.prepare, job.transfer, job.run, encoding)
        self._metrics.observe(job.plan.form.operator.name, seconds)
        reply.raw_headers += (
            (b"gemmserve-device", job.device.encode()),
            (b"gemmserve-kernel", job.kernel.encode()),
            (b"server-timing", _TIMING % tuple([value * 1000 for value in seconds])),
        )

    async def _finish(self, exchange: Exchange, job: Job) -> None:
        manager = self._core.manager
        if time.perf_counter() < job.deadline and manager.is_brief(job):
            await self._run_with_others(job)
            if job.done:
                return
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        job.on_done = lambda: loop.call_soon_threadsafe(_settle, done)
        manager.submit(job)
        watchers: list[asyncio.Task[None]] = []
        timer = loop.call_later(
            _WATCH_AFTER, lambda: watchers.append(loop.create_task(self._watch(exchange, job)))
        )
        try:
            await done
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
            if not job.done:
                manager.abandon(job)

    async def _run_with_others(self, job: Job) -> None:
        """Requests that arrived together are in this same turn of the event loop: let them join."""
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._run_gathered)
        self._gathered.append(job)
        await asyncio.sleep(0)

    def _run_gathered(self) -> None:
        jobs, self._gathered = self._gathered, []
        if sum(job.cost for job in jobs) < _BATCH_IN_PLACE:
            self._core.manager.run_in_place(jobs)

    async def _watch(self, exchange: Exchange, job: Job) -> None:
        """Drops a job when its client leaves or its deadline passes."""
        left = None if job.deadline == math.inf else job.deadline - time.perf_counter()
        with suppress(TimeoutError):
            async with asyncio.timeout(left):
                await exchange.receive()  # after the body, the only message is a disconnection
        self._core.manager.abandon(job)

    async def _learn(self, exchange: Exchange, endpoint: Endpoint, body: Bytes) -> Job:
        encoding, end = media.SAFETENSORS, min(header_end(body), len(body))
        exchange.reserve(end * json.GROWTH)
        job = await self.decode(
            exchange,
            endpoint.operator,
            lambda: _fields(exchange, endpoint, encoding, body),
            max(len(body), end * (_BINARY_IN_PLACE // LONGEST_HEADER)),
            encoding,
        )
        self._known.add(exchange.scope["path"], body, job.plan)
        return job


def _refuse_query(exchange: Exchange) -> None:
    """Passing over `?transpose_b=true` would give a wrong answer silently."""
    if query := exchange.scope["query_string"]:
        name = query.decode("latin-1").partition("&")[0].partition("=")[0] or "the query"
        raise invalid(name, "is in the URL; send every field in the body", "unknown_field")


def _fields(exchange: Exchange, endpoint: Endpoint, encoding: str, body: Bytes) -> dict[str, Any]:
    arities = tensor_fields(endpoint.operator)
    if encoding == media.JSON:
        fields = json.decode(body, arities)
    elif encoding == media.MULTIPART:
        fields = multipart.decode(body, exchange.header(b"content-type"), arities)
    else:
        fields = safetensors.decode_request(safetensors.read_header(body), body, arities)
    for name in fields.keys() & endpoint.fixed.keys():
        raise invalid(name, "comes from the path; leave it out", "unknown_field")
    return {**fields, **endpoint.fixed}


def _is_a_copy(array: Array) -> bool:
    """Whether it had to be converted, and so does not lie in the body."""
    return _is_a_copy(array.base) if isinstance(array.base, np.ndarray) else array.flags.owndata


async def _sized(
    exchange: Exchange, size: int, encoding: str, work: Callable[[], Result], accepted: bool = False
) -> Result:
    limit = _TEXT_IN_PLACE if encoding in (media.JSON, media.MULTIPART) else _BINARY_IN_PLACE
    if size <= limit:
        return work()
    return await exchange.offload(Lane.BULK if size > _BULK * limit else Lane.CODEC, work, accepted)


def _settle(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
