"""`gemmserve serve`: the application on uvicorn, in a process of its own."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import uvicorn
import uvloop

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.queue import DeviceQueue
from gemmserve.service.app import create_app
from gemmserve.service.http import arrivals
from gemmserve.service.http.connection import connections
from gemmserve.service.http.middleware import Middleware
from gemmserve.service.logs import configure_logging
from gemmserve.service.pipeline import memory
from gemmserve.service.settings import ServerSettings

if TYPE_CHECKING:
    from gemmserve.service.grpc.server import GrpcServer

_BACKLOG = 4096
_TRIM_EVERY, _LULL = 4, 16 << 20  # seconds; bytes in flight below which it is done
_TIME_TO_CLOSE = 4  # seconds for the engine, once requests have had their time
_OBJECTS_PER_COLLECTION = 200_000  # more than thousands of connections hold, so none is walked
_SWITCH_INTERVAL = 0.001  # the event loop waits this long for a busy thread, after each system call
_JOB_NICENESS = 7  # where they share a core, the event loop may take five sixths of it from jobs

log = logging.getLogger("gemmserve")


class Server(uvicorn.Server):
    """With `--grpc-port`, it starts and drains a gRPC server beside itself."""

    grpc: GrpcServer | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        app = cast(Middleware, self.config.app)
        settings = app.pipeline.settings
        where = {"url": url_of(sockets[0], "https" if settings.ssl_certfile else "http")}
        if settings.grpc_port is not None:
            from gemmserve.service.grpc.server import GrpcServer  # only then is grpcio loaded

            self.grpc = GrpcServer(app.pipeline, app.guard, sockets[0].getsockname()[0])
            await self.grpc.start()
            where["grpc"] = self.grpc.target
        log.info("serving", extra={**where, "store": str(settings.store)})
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.grpc:  # as one of uvicorn's tasks, for which it waits before the engine is closed
            self.server_state.tasks.add(task := asyncio.create_task(self.grpc.drain()))
            task.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)
        for connection in list(self.server_state.connections):  # or uvloop would wait for them
            connection.transport.abort()


def serve(settings: ServerSettings) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are keys to read again
    _tune_process()
    configure_logging()
    with listen(settings) as listener:
        if settings.grpc_port:  # to fail now, and with the reason, which grpcio does not give
            listen(settings, "grpc_port").close()
        server = new_server(app := create_app(settings), settings)
        if len(app.pipeline.core.manager.devices) > 1:
            memory.keep_freed()
        else:  # a GPU's threads would interrupt the event loop, and cost it a tenth of its rate
            sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.collect()  # the start leaves some MiB in cycles
        gc.freeze()  # what exists now stays, so collections need not walk it
        # Having drained, uvicorn raises the signal again. That was a clean stop, so exit with 0.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
        uvloop.run(_run(server, app, listener))


def new_server(app: Middleware, settings: ServerSettings) -> Server:
    if (settings.ssl_keyfile or settings.ssl_ca_certs) and not settings.ssl_certfile:
        raise GemmserveError("--ssl-certfile is missing; the other --ssl flags need it")
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=cast(Any, connections(settings)),
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=settings.idle_timeout,
        timeout_lame_duck=settings.shutdown_delay,
        timeout_graceful_shutdown=settings.shutdown_timeout,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        message = f"the files of the --ssl flags cannot be used as PEM: {error.strerror}"
        raise GemmserveError(message) from None
    server = Server(config)
    app.pipeline.is_draining = lambda: server.should_exit
    return server


def listen(settings: ServerSettings, setting: str = "port") -> socket.socket:
    port = getattr(settings, setting)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise GemmserveError(
            f"cannot listen on {settings.host}, port {port}: {reason}; "
            f"choose another --host or --{setting.replace('_', '-')}"
        ) from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _tune_process() -> None:
    memory.share_arenas()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if sys.platform == "linux":
        DeviceQueue.niceness = _JOB_NICENESS
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the usual 1,024 is fewer than the requests that may wait
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


async def _run(server: uvicorn.Server, app: Middleware, listener: socket.socket) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, app.guard.reread_keys)
    if not (ipaddress.ip_address(listener.getsockname()[0]).is_loopback or app.guard.authenticates):
        log.warning("anyone who can reach this address may use it; set GEMMSERVE_API_KEY")
    tasks = [asyncio.create_task(chore) for chore in (_trim_memory(app), _bound_exit(server, app))]
    # uvloop takes one connection from each socket in a turn, too few when a crowd arrives.
    await server.serve([listener, *(listener.dup() for _ in range(arrivals.PER_TURN - 1))])
    for task in tasks:
        task.cancel()


async def _trim_memory(app: Middleware) -> None:
    while True:
        await asyncio.sleep(_TRIM_EVERY)
        if app.pipeline.budget.reserved - app.pipeline.budget.unused < _LULL:
            await asyncio.to_thread(memory.give_back)


async def _bound_exit(server: uvicorn.Server, app: Middleware) -> None:
    """Jobs stop when told to. A hung driver or disk does not, nor the import of a model."""
    while not server.should_exit:
        await asyncio.sleep(0.05)
    log.info("shutting down")
    settings = app.pipeline.settings
    grace = settings.shutdown_delay + settings.shutdown_timeout
    timer = threading.Timer(grace + _TIME_TO_CLOSE, _give_up)
    timer.daemon = True
    timer.start()


def _give_up() -> None:
    log.error("work was still running at the end of the grace period")
    os._exit(1)  # the store is safe to leave at any moment
