"""When a call is tried again, and which error ends it."""

from __future__ import annotations

import random
import ssl
from contextlib import suppress

import httpx2
import orjson

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.service.client.endpoint import Answer, Endpoint

BROKEN = (httpx2.TransportError, OSError)  # what a connection can raise

_PASSING = ("overloaded", "draining", "replaced", "out_of_memory", "unavailable", "timeout")
_PASSING_AT_A_PROXY = (429, 502, 503, 504)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # by the release of OpenSSL
_MAYBE_CHANGED = "an answer was lost, so this change may have been made; read the name again"
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.05, 2.0, 30


class Attempts:
    """The tries of one call. Every request but a PATCH can be repeated without harm.

    After a failure, this gives the seconds to pause before the next try, or raises the error.
    """

    def __init__(self, endpoint: Endpoint, method: str) -> None:
        self._endpoint = endpoint
        self._method = method
        self._failures = 0
        self._maybe_done = False

    def succeeded(self, answer: Answer) -> bool:
        if answer.status == 404 and self._method == "DELETE":
            return self._maybe_done  # then it was the answer that got lost
        return answer.status == 200

    def after_refusal(self, answer: Answer) -> float:
        if answer.status == 412 and self._maybe_done:
            raise GemmserveError(_MAYBE_CHANGED, "unavailable")
        error = self._error(answer)
        # A proxy has lost the answer, or a shutdown has given up waiting for it.
        if answer.status in (502, 504) or error.code == "draining":
            self._lose_answer()
        # Up to twice as long as asked, so that clients refused together do not return together.
        return self._pause(error) + _retry_after(answer) * random.uniform(1, 2)

    def after_break(self, error: Exception, was_idle: bool) -> float:
        url, cause = self._endpoint.origin, _first_cause(error)
        if isinstance(error, httpx2.TimeoutException | TimeoutError):
            message = f"{url} did not answer within {self._endpoint.timeout} s; raise timeout"
            raise GemmserveError(message, "deadline") from None
        if isinstance(cause, ssl.SSLCertVerificationError):
            cure = "name its authority in the variable SSL_CERT_FILE"
            message = f"{url} is not trusted: {cause.verify_message}; {cure}"
            raise GemmserveError(message, "untrusted") from None
        if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS:
            complaint = f"is {url}, but that port does not speak TLS; use http://"
            raise invalid("url", complaint) from None
        connected = not isinstance(error, httpx2.ConnectError)
        if connected:
            self._lose_answer()
        if was_idle and connected:  # the server closes connections that lie idle
            return 0.0
        cure = "is `gemmserve serve` running there?"
        if connected and not self._endpoint.is_tls:
            cure += " If it serves TLS, use https://"
        reason = shorten(str(cause) or "the connection closed")
        return self._pause(GemmserveError(f"cannot reach {url} ({reason}); {cure}", "unavailable"))

    def _lose_answer(self) -> None:
        self._maybe_done = True
        if self._method == "PATCH":  # its rows would be appended twice
            raise GemmserveError(_MAYBE_CHANGED, "unavailable") from None

    def _pause(self, error: GemmserveError) -> float:
        if error.code not in _PASSING or self._failures >= self._endpoint.retries:
            raise error from None
        self._failures += 1
        return min(_FIRST_PAUSE * (1 << self._failures - 1), _LONGEST_PAUSE) * random.random()

    def _error(self, answer: Answer) -> GemmserveError:
        with suppress(orjson.JSONDecodeError, KeyError, TypeError):
            fields = orjson.loads(answer.body)
            if isinstance(inner := fields["error"], dict):  # in OpenAI's form
                fields = {"error": inner["message"], "code": inner["code"], "field": inner["param"]}
            cure = "; set GEMMSERVE_API_KEY, or pass api_key" * (answer.status == 401)
            return GemmserveError(fields["error"] + cure, fields["code"], fields["field"])
        # Not ours: a proxy's, or another server's.
        text = shorten(str(answer.body[:100], errors="replace"))
        if location := answer.headers.get("location"):
            text = f"it points to {shorten(location)}; correct the url"
        code = "unavailable" if answer.status in _PASSING_AT_A_PROXY else "unexpected_answer"
        return GemmserveError(f"the server answered {answer.status}: {text}", code)


def _retry_after(answer: Answer) -> int:
    text = answer.headers.get("retry-after", "")
    return min(int(text[:9]), _LONGEST_RETRY_AFTER) if text.isdecimal() else 0


def _first_cause(error: BaseException) -> BaseException:
    """The socket's own error. httpx wraps httpcore's, which holds it as its argument."""
    wrapped = error.__cause__ or error
    return next((one for one in wrapped.args if isinstance(one, Exception)), error)
