"""A response whose body stays in pieces, so that large tensors are never copied to be sent."""

from __future__ import annotations

from collections.abc import Sequence

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.safetensors import Bytes

RETRY_AFTER = 1  # seconds
JOINED_AT_MOST = 1 << 16  # bytes that cost less to copy than a system call does
_CHUNK = 1 << 20  # what one slow reader can make the server buffer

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


class Reply(Response):
    def __init__(self, pieces: Sequence[Bytes], media_type: str, status_code: int = 200) -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.status_code = status_code
        self.background = None
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self.size),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        if self.size <= JOINED_AT_MOST:
            await send({"type": "http.response.body", "body": b"".join(self.pieces)})
            return
        left = self.size
        for piece in (memoryview(piece) for piece in self.pieces):
            for start in range(0, len(piece), _CHUNK):
                chunk = piece[start : start + _CHUNK]
                left -= len(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": left > 0})


def json_reply(content: object, status_code: int = 200) -> Reply:
    text = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
    return Reply([text], "application/json", status_code)


def error_reply(error: GemmserveError) -> Reply:
    status = STATUS.get(error.code, INVALID)
    reply = json_reply({"error": str(error), "code": error.code, "field": error.field}, status)
    if status == 503:
        reply.raw_headers.append((b"retry-after", b"%d" % RETRY_AFTER))
    if status == 401:
        reply.raw_headers.append((b"www-authenticate", b"Bearer"))
    return reply
