"""What the connections of one server share."""

from __future__ import annotations

from dataclasses import dataclass, field

from uvicorn.server import ServerState

from gemmserve.service.front import Front
from gemmserve.service.http import framing
from gemmserve.service.http.stream import READ_AHEAD
from gemmserve.service.reply import Reply
from gemmserve.service.settings import ServerSettings


@dataclass(frozen=True)
class Site:
    app: Front
    settings: ServerSettings
    server: ServerState  # by which uvicorn knows what to wait for when it shuts down
    landing: memoryview = field(default_factory=lambda: memoryview(bytearray(READ_AHEAD)))

    def encode(self, reply: Reply, keep_alive: bool) -> bytes:
        """A short answer that does not go through ASGI."""
        headers = [*self.server.default_headers, *reply.raw_headers]
        return b"".join([framing.write_head(reply.status_code, headers, keep_alive), *reply.pieces])
