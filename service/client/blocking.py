"""`Client`: the methods of `Engine`, over HTTP."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any, Concatenate, Self, cast

import httpx2

from gemmserve.engine.api.methods import OperatorMethods
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.service.client import calls, text_calls
from gemmserve.service.client.calls import Arguments, Calls, RemoteCall, Result
from gemmserve.service.client.endpoint import (
    DEFAULT_URL,
    ONE_CONNECTION,
    Answer,
    Body,
    Endpoint,
    Progress,
)
from gemmserve.service.client.retries import BROKEN, Attempts


def _method(
    make: Callable[Arguments, RemoteCall[Result] | Calls[Result]],
) -> Callable[Concatenate[Client | _Remote, Arguments], Result]:
    def method(
        self: Client | _Remote, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return self._session.send_all(calls.in_steps(make(*args, **kwargs)))

    calls.document(method, make)
    return method


class Client(OperatorMethods):
    """Talks to a gemmserve server. Any number of threads may share one.

    `api_key` defaults to the variable GEMMSERVE_API_KEY. A request is tried up to `retries` more
    times, with back-off, while the server is overloaded, restarting or out of reach. `timeout` is
    in seconds, for each try; the server is told it, and drops the work when it has passed.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 5,
    ) -> None:
        self._session = Session(Endpoint(url, api_key, timeout, retries))
        self.weights = RemoteWeights(self._session)
        self.models = RemoteModels(self._session)

    embed = _method(text_calls.embed)
    rerank = _method(text_calls.rerank)
    classify = _method(text_calls.classify)
    devices = _method(calls.devices)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._session.send(calls.run(operator, fields))

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return self._session.send(calls.validate(operator, fields))


class Session:
    """Sends calls, over connections that it keeps alive."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle: list[httpx2.HTTPTransport] = []
        self._process = os.getpid()

    def send(self, call: RemoteCall[Result], progress: Progress | None = None) -> Result:
        if self._process != os.getpid():  # after a fork, we would read the parent's answers
            self.close()
            self._process = os.getpid()
        endpoint = self._endpoint
        attempts = Attempts(endpoint, call.method)
        request = endpoint.request(call, Body(call.body, progress), endpoint.timeout)
        while True:
            was_idle = bool(self._idle)
            try:
                answer = self._exchange(request)
            except BROKEN as error:
                self.close()  # the other idle connections are likely as dead as this one
                pause = attempts.after_break(error, was_idle)
            else:
                if attempts.succeeded(answer):
                    call.heed(answer.headers)
                    return call.read(answer.body)
                pause = attempts.after_refusal(answer)
            time.sleep(pause)

    def send_all(self, several: Calls[Result]) -> Result:
        try:
            call = next(several)
            while True:
                try:
                    call = several.send(self.send(call))
                except GemmserveError as error:
                    call = several.throw(error)
        except StopIteration as end:
            return cast(Result, end.value)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _exchange(self, request: httpx2.Request) -> Answer:
        try:
            transport = self._idle.pop()
        except IndexError:
            transport = httpx2.HTTPTransport(self._endpoint.tls, limits=ONE_CONNECTION)
        with closing(transport.handle_request(request)) as response:
            answer = Answer(response)
            for chunk in response.iter_raw():
                answer.add(chunk)
        self._idle.append(transport)
        return answer


class _Remote:
    def __init__(self, session: Session) -> None:
        self._session = session


class RemoteWeights(_Remote):
    """The server's stored weights, with the methods of `Engine.weights`."""

    put = _method(calls.put_weights)
    append = _method(calls.append_weights)
    get = _method(calls.get_weights)
    describe = _method(calls.describe_weights)
    list = _method(calls.list_weights)
    delete = _method(calls.delete_weights)


class RemoteModels(_Remote):
    """The server's stored models, with the methods of `Engine.models`."""

    put = _method(calls.put_model)
    get = _method(calls.get_model)
    describe = _method(calls.describe_model)
    list = _method(calls.list_models)
    history = _method(calls.history_of_model)
    rollback = _method(calls.rollback_model)
    delete = _method(calls.delete_model)
