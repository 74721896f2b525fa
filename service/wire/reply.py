"""An answer whose body stays in pieces, so that large tensors are never copied to be sent."""

from __future__ import annotations

from collections.abc import Sequence

import orjson

from gemmserve.engine.tensors.safetensors import Bytes


class Reply:
    def __init__(self, pieces: Sequence[Bytes], media_type: str, status_code: int = 200) -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.media_type = media_type
        self.status_code = status_code
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self.size),
        ]


def json_reply(content: object, status_code: int = 200) -> Reply:
    text = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
    return Reply([text], "application/json", status_code)
