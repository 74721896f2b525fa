"""From an exception to its status and its answer."""

from __future__ import annotations

import asyncio
import logging

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.wire.reply import Reply, json_reply

STATUS = {
    "unreadable": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "not_acceptable": 406,
    "timeout": 408,
    "digest_mismatch": 409,
    "corrupt": 409,
    "precondition_failed": 412,
    "too_large": 413,
    "unsupported_encoding": 415,
    "header_too_large": 431,
    "internal": 500,
    "overloaded": 503,
    "draining": 503,
    "not_ready": 503,
    "device_down": 503,
    "out_of_memory": 503,
    "replaced": 503,
    "store_down": 503,
    "deadline": 504,
    "store_full": 507,
}
INVALID = 422  # every other code
# The last two come of a wrong base URL. OpenAI's client shows no message but one in its own form.
_OPENAI_PATHS = ("/v1/embeddings", "/v1/models", "/embeddings", "/v1/v1/")
_TEI_PATHS = ("/embed", "/rerank", "/predict", "/similarity", "/tokenize", "/info")

log = logging.getLogger("gemmserve")


def explain(error: BaseException) -> GemmserveError:
    """What the client is told. A fault of ours goes to the log."""
    if isinstance(error, asyncio.CancelledError):  # by a shutdown whose time has run out
        return GemmserveError("the server is shutting down; retry", "draining")
    if isinstance(error, GemmserveError):
        _drop_frames(error)
        return error
    if isinstance(error, MemoryError):
        _drop_frames(error)
        return GemmserveError("the server is out of memory; retry", "out_of_memory")
    log.error("a request failed", exc_info=error)
    message = "gemmserve failed; its log has the details, under this answer's X-Request-Id"
    return GemmserveError(message, "internal")


def error_reply(error: GemmserveError, retry_after: int = 1, path: str = "") -> Reply:
    """On the paths of others' protocols, it has the form that their clients read."""
    status = STATUS.get(error.code, INVALID)
    body: dict[str, object] = {"error": str(error), "code": error.code, "field": error.field}
    if path.startswith(_OPENAI_PATHS):
        kind = "invalid_request_error" if status < 500 else "server_error"
        fields = {"message": str(error), "type": kind, "param": error.field, "code": error.code}
        body = {"error": fields}
    elif path in _TEI_PATHS:
        ours = "Overloaded" if status == 503 else "Backend"
        body["error_type"] = "Validation" if status < 500 else ours
    reply = json_reply(body, status)
    if status == 503:
        reply.raw_headers.append((b"retry-after", b"%d" % retry_after))
    if status == 401:
        reply.raw_headers.append((b"www-authenticate", b"Bearer"))
    return reply


def has_left() -> GemmserveError:
    return GemmserveError("the client left before its body was complete", "unreadable")


def stalled(part: str, seconds: float) -> GemmserveError:
    message = f"the request's {part} stalled for {seconds:g} s; send it again"
    return GemmserveError(message, "timeout")


def _drop_frames(error: BaseException | None) -> None:
    """They hold the body, in cycles that the collector may not visit for a long time."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
