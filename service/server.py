"""Runs the application on uvicorn."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import cast

import uvicorn

from gemmserve.engine.errors import GemmserveError
from gemmserve.service import heap
from gemmserve.service.app import create_app
from gemmserve.service.front import Front
from gemmserve.service.guard import is_loopback
from gemmserve.service.http.acceptor import BACKLOG, Acceptor
from gemmserve.service.http.connection import Connection
from gemmserve.service.http.site import Site
from gemmserve.service.logs import configure_logging
from gemmserve.service.settings import ServerSettings

_SWEEP = 0.5  # seconds
_LULL_TICKS = 20  # uvicorn ticks ten times a second
_LAST_WORDS = 2  # seconds to close the devices, once requests have had their time
_OBJECTS_PER_COLLECTION = 20_000  # more than a full queue holds, so that it is not walked in vain
_SWITCH_INTERVAL = 0.001  # the event loop waits this long for a busy thread, after each system call

log = logging.getLogger("gemmserve")


class Server(uvicorn.Server):
    def __init__(self, app: Front, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http="httptools",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_lame_duck=settings.shutdown_delay,
            timeout_graceful_shutdown=settings.shutdown_timeout,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
        )
        if (settings.ssl_keyfile or settings.ssl_ca_certs) and not settings.ssl_certfile:
            raise GemmserveError("--ssl-certfile is missing; the other --ssl flags need it")
        try:
            config.load()
        except OSError as error:
            message = f"the files of the --ssl flags cannot be used as PEM: {error.strerror}"
            raise GemmserveError(message) from None
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        site = Site(self._app, self._settings, self.server_state)
        for listener in sockets or []:
            self.servers.append(Acceptor(listener, site, self.config.ssl))  # type: ignore[arg-type]
        self._sweep()

    def _sweep(self) -> None:
        """Uvicorn's ticks stop at a shutdown, which a stalled client would then hold up."""
        asyncio.get_running_loop().call_later(_SWEEP, self._sweep)  # first, to outlive an error
        for connection in list(self.server_state.connections):
            cast(Connection, connection).sweep(_SWEEP)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._app.state.draining = True
        super().handle_exit(sig, frame)


class _Process(Server):
    """A server that has its process to itself, and may end it."""

    async def on_tick(self, counter: int) -> bool:
        if counter % _LULL_TICKS == 0 and self._app.admission.budget.has_ebbed():
            await asyncio.to_thread(heap.give_back)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("shutting down")
        grace = self.config.timeout_lame_duck + (self.config.timeout_graceful_shutdown or 0)
        watchdog = threading.Timer(grace + _LAST_WORDS, _give_up)
        watchdog.daemon = True
        watchdog.start()
        await super().shutdown(sockets)


def _give_up() -> None:
    """A kernel cannot be interrupted. The store is safe to leave at any moment."""
    log.error("work was still running at the end of the grace period")
    os._exit(1)


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise GemmserveError(
            f"cannot listen on {settings.host}, port {settings.port}: {reason}; "
            "choose another --host or --port"
        ) from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def serve(settings: ServerSettings) -> None:
    heap.share_one_arena()
    configure_logging()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the usual 1,024 is fewer than the requests that may wait
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with listen(settings) as listener:
        server = _Process(create_app(settings), settings)
        gc.freeze()  # what exists now stays, so collections need not walk it
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        # Having drained, uvicorn raises the signal again. That was a clean stop, so exit with 0.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        url = url_of(listener, "https" if settings.ssl_certfile else "http")
        log.info("serving", extra={"url": url, "store": str(settings.store)})
        if not (is_loopback(settings.host) or settings.api_key_file or settings.ssl_ca_certs):
            log.warning("anyone who can reach this address may use it; set --api-key-file")
        server.run([listener])
