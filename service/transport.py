"""The client's connections: kept alive, shared among threads, and retried where that is safe."""

from __future__ import annotations

import http.client
import random
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.safetensors import Bytes

Progress = Callable[[int], object]  # told each number of bytes that has been sent

_PASSING = ("overloaded", "draining", "replaced", "out_of_memory", "unavailable", "timeout")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_JOINED_AT_MOST, _CHUNK = 1 << 16, 1 << 22


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytearray


class Transport:
    """Every request of the API can be repeated without harm, so all are retried alike."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None, retries: int) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise invalid("url", "must be like http://localhost:8000")
        self._secure = parts.scheme == "https"
        self._prefix = parts.path.rstrip("/")
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        if timeout is not None:  # the server need not finish what nobody waits for
            self._headers["Gemmserve-Deadline"] = f"{timeout:g}"
        self._timeout = timeout
        self._retries = retries
        self._idle: list[http.client.HTTPConnection] = []

    def request(
        self,
        method: str,
        path: str,
        body: Sequence[Bytes] = (),
        headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> bytearray:
        """The body of a successful answer. Any other raises its error."""
        attempt, maybe_done = 0, False
        while True:
            least, reusing = 0.0, bool(self._idle)
            try:
                answer = self._exchange(method, path, body, headers or {}, progress)
            except TimeoutError:
                message = f"{self._url} did not answer within {self._timeout} s; raise timeout"
                raise GemmserveError(message, "deadline") from None
            except ssl.SSLCertVerificationError as cause:
                cure = "name its authority in the variable SSL_CERT_FILE"
                message = f"{self._url} is not trusted: {cause.verify_message}; {cure}"
                raise GemmserveError(message, "untrusted") from None
            except (OSError, http.client.HTTPException) as cause:
                self.close()  # the other idle connections are likely as dead as this one
                maybe_done |= not isinstance(cause, ConnectionRefusedError)
                if reusing:  # the server closes connections that lie idle
                    continue
                message = f"cannot reach {self._url} ({cause}); is `gemmserve serve` running there?"
                error = GemmserveError(message, "unavailable")
            else:
                if answer.status == 200:
                    return answer.body
                error = _read_error(answer)
                if method == "DELETE" and maybe_done and error.code == "not_found":
                    return answer.body  # it was the answer that got lost
                with suppress(ValueError):
                    least = min(float(answer.headers.get("Retry-After", 0)), 30)
            if error.code not in _PASSING or attempt == self._retries:
                raise error
            time.sleep(least + min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.random())
            attempt += 1

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _exchange(
        self,
        method: str,
        path: str,
        body: Sequence[Bytes],
        headers: Mapping[str, str],
        progress: Progress | None,
    ) -> Answer:
        try:
            connection = self._idle.pop()
        except IndexError:
            kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
            connection = kind(*self._address, timeout=self._timeout)
        try:
            size = sum(map(len, body))
            connection.putrequest(method, self._prefix + path, skip_accept_encoding=True)
            for name, value in {**self._headers, **headers, "Content-Length": str(size)}.items():
                connection.putheader(name, value)
            # A server that refuses a large body says why before it has read it all.
            with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                _send(connection, [b"".join(body)] if size <= _JOINED_AT_MOST else body, progress)
            response = connection.getresponse()
            answer = Answer(response.status, response.headers, _read(response))
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return answer


def _send(
    connection: http.client.HTTPConnection, body: Sequence[Bytes], progress: Progress | None
) -> None:
    connection.endheaders()
    sent = 0
    for piece in (memoryview(piece) for piece in body):
        for start in range(0, len(piece), _CHUNK):
            connection.send(chunk := piece[start : start + _CHUNK])
            sent += len(chunk)
            if progress:
                progress(sent)


def _read(response: http.client.HTTPResponse) -> bytearray:
    """Into writable memory, so that results can be changed in place."""
    if not response.length:
        return bytearray(response.read())
    body = bytearray(response.length)
    rest = memoryview(body)
    while rest:
        if not (count := response.readinto(rest)):
            raise http.client.IncompleteRead(b"")
        rest = rest[count:]
    return body


def _read_error(answer: Answer) -> GemmserveError:
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        fields = orjson.loads(answer.body)
        return GemmserveError(fields["error"], fields["code"], fields["field"])
    # Not ours: a proxy's, or another server's.
    text = shorten(answer.body[:100].decode(errors="replace"))
    code = "unavailable" if answer.status in (502, 503, 504) else "unexpected_answer"
    return GemmserveError(f"the server answered {answer.status}: {text}", code)
