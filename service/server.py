"""Runs the application on uvicorn."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
from types import FrameType

import uvicorn

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.app import create_app
from gemmserve.service.front import Front
from gemmserve.service.logs import configure_logging
from gemmserve.service.settings import ServerSettings

log = logging.getLogger("gemmserve")


class Server(uvicorn.Server):
    def __init__(self, app: Front, settings: ServerSettings) -> None:
        self._app = app
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http="httptools",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than proxies keep theirs, so that they close first
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._app.state.draining = True
        super().handle_exit(sig, frame)


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise GemmserveError(
            f"cannot listen on {settings.host}, port {settings.port}: {reason}; "
            "choose another --host or --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def serve(settings: ServerSettings) -> None:
    configure_logging()
    with listen(settings) as listener:
        server = Server(create_app(settings), settings)
        gc.freeze()  # what exists now stays, so collections need not walk it
        log.info("serving", extra={"url": url_of(listener), "store": str(settings.store)})
        # Having drained, uvicorn raises the signal again. That was a clean stop, so exit with 0.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: None)
        server.run([listener])
