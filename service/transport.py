"""The client's connections: kept alive, shared among threads, and retried where that is safe."""

from __future__ import annotations

import random
import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote, urlsplit

import httptools
import orjson

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.safetensors import Bytes

Progress = Callable[[int], object]  # told each number of bytes that has been sent

_PASSING = ("overloaded", "draining", "replaced", "out_of_memory", "unavailable", "timeout")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_JOINED_AT_MOST, _CHUNK = 1 << 16, 1 << 22
_RECEIVED_AT_ONCE = 100_000  # under the size for which malloc maps fresh pages


class Answer:
    """Read by httptools. The standard library's client would take longer than the server does."""

    def __init__(self, connection: socket.socket) -> None:
        self.body = bytearray()  # writable, so that results can be changed in place
        self.headers: dict[bytes, bytes] = {}
        self.keep_alive = self._complete = False
        self.on_body = self.body.extend
        self.on_header = self.headers.__setitem__
        self._parser = httptools.HttpResponseParser(self)
        while not self._complete:
            if not (data := connection.recv(_RECEIVED_AT_ONCE)):
                raise ConnectionError("the connection closed before the answer's end")
            self._parser.feed_data(data)
        self.status: int = self._parser.get_status_code()
        del self._parser  # it refers back to this

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self.keep_alive = self._parser.should_keep_alive()

    def retry_after(self) -> float:
        values = [value for name, value in self.headers.items() if name.lower() == b"retry-after"]
        return min(int(values[0][:9]), 30) if values and values[0].isdigit() else 0


class Transport:
    """Every request of the API can be repeated without harm, so all are retried alike."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None, retries: int) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = (
                parts.hostname or "",
                parts.port or (443 if parts.scheme == "https" else 80),
            )
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise invalid("url", "must be like http://localhost:8000")
        host, key = parts.netloc.rpartition("@")[2], (api_key or "").strip()
        if not key.isprintable():
            raise invalid("api_key", "must be one line of text")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._url = f"{parts.scheme}://{host}"
        self._common = f"Host: {host}\r\n" + (f"Authorization: Bearer {key}\r\n" if key else "")
        if timeout is not None:  # the server need not finish what nobody waits for
            self._common += f"Gemmserve-Deadline: {timeout:g}\r\n"
        self._timeout = timeout
        self._retries = retries
        self._idle: list[socket.socket] = []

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
            except (OSError, httptools.HttpParserError) as cause:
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
                least = answer.retry_after()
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
        size = sum(map(len, body))
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._common}{lines}"
        pieces = [f"{head}Content-Length: {size}\r\n\r\n".encode(), *body]
        connection = self._connection()
        try:
            # A server that refuses a large body says why before it has read it all.
            with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                _send(
                    connection, [b"".join(pieces)] if size <= _JOINED_AT_MOST else pieces, progress
                )
            answer = Answer(connection)
        except BaseException:
            connection.close()
            raise
        if answer.keep_alive:
            self._idle.append(connection)
        else:
            connection.close()
        return answer

    def _connection(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        connection = socket.create_connection(self._address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is None:
            return connection
        return self._tls.wrap_socket(connection, server_hostname=self._address[0])


def _send(connection: socket.socket, pieces: Sequence[Bytes], progress: Progress | None) -> None:
    sent = 0
    for piece in (memoryview(piece) for piece in pieces):
        for start in range(0, len(piece), _CHUNK):
            connection.sendall(chunk := piece[start : start + _CHUNK])
            sent += len(chunk)
            if progress:
                progress(sent)


def _read_error(answer: Answer) -> GemmserveError:
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        fields = orjson.loads(answer.body)
        return GemmserveError(fields["error"], fields["code"], fields["field"])
    # Not ours: a proxy's, or another server's.
    text = shorten(answer.body[:100].decode(errors="replace"))
    code = "unavailable" if answer.status in (502, 503, 504) else "unexpected_answer"
    return GemmserveError(f"the server answered {answer.status}: {text}", code)
