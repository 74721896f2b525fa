"""`AsyncClient`: the methods of `Client` as coroutines."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from functools import partial
from inspect import isgeneratorfunction
from typing import Any, Concatenate, Self, cast

import httpcore2
import httpx2

from gemmserve.engine.api.methods import AsyncOperatorMethods
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.service.client import calls, text_calls
from gemmserve.service.client.calls import Arguments, Calls, RemoteCall, Result
from gemmserve.service.client.endpoint import (
    DEFAULT_URL,
    ONE_CONNECTION,
    SMALL,
    Answer,
    Body,
    Endpoint,
)
from gemmserve.service.client.retries import BROKEN, Attempts

_MAX_CONNECTIONS = 128  # further calls wait, so that a large `gather` cannot overload a server
_REFUSAL_WAIT = 1.0  # seconds within which a server refuses a request by its head


def _method(
    make: Callable[Arguments, RemoteCall[Result] | Calls[Result]],
) -> Callable[Concatenate[AsyncClient | _AsyncRemote, Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: AsyncClient | _AsyncRemote, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        # An upload may read a file or convert tensors. A generator does nothing yet.
        work = partial(make, *args, **kwargs)
        made = work() if isgeneratorfunction(make) else await asyncio.to_thread(work)
        reads_files = kwargs.get("images") is not None
        return await self._session.send_all(calls.in_steps(made), on_thread=reads_files)

    calls.document(method, make)
    return method


async def _made(
    make: Callable[[str, Mapping[str, Any]], Result], operator: str, fields: Mapping[str, Any]
) -> Result:
    """Images are read and encoded on a thread. Tensors are not worth one."""
    if "images" in fields:
        return await asyncio.to_thread(make, operator, fields)
    return make(operator, fields)


class AsyncClient(AsyncOperatorMethods):
    """`Client` for asyncio. The tasks of one event loop may share one.

    Cancelling a call makes the server drop its work.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 5,
    ) -> None:
        self._session = AsyncSession(Endpoint(url, api_key, timeout, retries))
        self.weights = AsyncWeights(self._session)
        self.models = AsyncModels(self._session)

    embed = _method(text_calls.embed)
    rerank = _method(text_calls.rerank)
    classify = _method(text_calls.classify)
    devices = _method(calls.devices)

    async def close(self) -> None:
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return await self._session.send(await _made(calls.run, operator, fields))

    async def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return await self._session.send(await _made(calls.validate, operator, fields))


class AsyncSession:
    """Sends calls, over connections that it keeps alive."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def send(self, call: RemoteCall[Result]) -> Result:
        self._follow_loop()
        attempts = Attempts(self._endpoint, call.method)
        async with self._slots:
            while True:
                was_idle = bool(self._idle)
                try:
                    async with asyncio.timeout(self._endpoint.timeout):
                        answer = await self._attempt(call)
                except BROKEN as error:
                    await self.close()  # the other idle connections are likely as dead as this one
                    pause = attempts.after_break(error, was_idle)
                else:
                    if attempts.succeeded(answer):
                        call.heed(answer.headers)
                        return call.read(answer.body)
                    pause = attempts.after_refusal(answer)
                await asyncio.sleep(pause)

    async def send_all(self, several: Calls[Result], on_thread: bool = False) -> Result:
        def resume(outcome: object) -> RemoteCall[Any] | StopIteration:
            try:
                if isinstance(outcome, GemmserveError):
                    return several.throw(outcome)
                return several.send(outcome)
            except StopIteration as end:  # which cannot be raised out of a thread
                return end

        outcome: object = None
        while True:
            call = await asyncio.to_thread(resume, outcome) if on_thread else resume(outcome)
            if isinstance(call, StopIteration):
                return cast(Result, call.value)
            try:
                outcome = await self.send(call)
            except GemmserveError as error:
                outcome = error

    async def close(self) -> None:
        self._follow_loop()
        while self._idle:
            await self._idle.pop().aclose()

    def _follow_loop(self) -> None:
        """Each `asyncio.run` has a loop of its own, and what belongs to an earlier one is dead."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._idle, self._slots = loop, [], asyncio.Semaphore(_MAX_CONNECTIONS)

    async def _attempt(self, call: RemoteCall[Any]) -> Answer:
        try:
            return await self._exchange(self._endpoint.request(call, Body(call.body)))
        except httpx2.ReadError:
            # A server may refuse a large body and hang up. When a write fails, asyncio throws away
            # what it has not read, so ask for the refusal again with the head alone.
            if call.size > SMALL:
                with suppress(*BROKEN):
                    head = self._endpoint.request(call, _Withheld(), _REFUSAL_WAIT)
                    return await self._exchange(head)
            raise

    async def _exchange(self, request: httpx2.Request) -> Answer:
        """If it is cancelled, httpx closes the connection, and the server drops the work."""
        try:
            transport = self._idle.pop()
        except IndexError:
            transport = httpx2.AsyncHTTPTransport(self._endpoint.tls, limits=ONE_CONNECTION)
        async with aclosing(await transport.handle_async_request(request)) as response:
            answer = Answer(response)
            async for chunk in response.aiter_raw():
                answer.add(chunk)
        self._idle.append(transport)
        return answer


class _Withheld(httpx2.AsyncByteStream):
    """A body that is never sent. After a failed write, httpx goes on to read the answer."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        raise httpcore2.WriteError


class _AsyncRemote:
    def __init__(self, session: AsyncSession) -> None:
        self._session = session


class AsyncWeights(_AsyncRemote):
    put = _method(calls.put_weights)
    append = _method(calls.append_weights)
    get = _method(calls.get_weights)
    describe = _method(calls.describe_weights)
    list = _method(calls.list_weights)
    delete = _method(calls.delete_weights)


class AsyncModels(_AsyncRemote):
    put = _method(calls.put_model)
    get = _method(calls.get_model)
    describe = _method(calls.describe_model)
    list = _method(calls.list_models)
    history = _method(calls.history_of_model)
    rollback = _method(calls.rollback_model)
    delete = _method(calls.delete_model)
