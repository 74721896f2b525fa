"""The server's log: one JSON object a line, which never holds tensor data or keys."""

from __future__ import annotations

import itertools
import logging
import re
import secrets
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

import orjson

request_id: ContextVar[bytes] = ContextVar("request_id", default=b"")

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")


class RequestIds:
    def __init__(self) -> None:
        self._pattern = secrets.token_hex(4).encode() + b"-%x"
        self._serials = itertools.count(1)

    def begin(self, offered: bytes | None) -> bytes:
        """The client's id if it is usable, or a new one. This context then logs under it."""
        if not offered or not _USABLE_ID.fullmatch(offered):
            offered = self._pattern % next(self._serials)
        request_id.set(offered)
        return offered


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _BUILT_IN},
        }
        if identifier := request_id.get():
            line["request_id"] = identifier.decode()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line, default=str).decode()


def configure_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gemmserve").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes bad bodies
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # it warns of each bad request
    logging.captureWarnings(True)
