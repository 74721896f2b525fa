"""grpcio's server, on the event loop of the HTTP server, with the same address, TLS and limits."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import grpc

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.grpc.calls import WINDOW, Calls
from gemmserve.service.grpc.health import HealthService
from gemmserve.service.grpc.inference import InferenceService
from gemmserve.service.grpc.messages import HEALTH, INFERENCE
from gemmserve.service.grpc.stalls import end_stalled
from gemmserve.service.http.guard import Guard
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.settings import ServerSettings

_LARGEST_OPTION = 2**31 - 1
_RPCS_PER_CONNECTION = 128  # a client keeps any more waiting on its own side
_MOST_UNSEEN = 1024  # RPCs in each of gRPC's queues, which the event loop has yet to see
_READ_AHEAD = 1 << 18  # bytes of a connection
_LARGEST_FRAME = 2**24 - 1  # in HTTP/2
_PING_EVERY = 60  # seconds, to find clients that have vanished


class GrpcServer:
    """Only the event loop may make and use one."""

    def __init__(self, pipeline: Pipeline, guard: Guard, address: str) -> None:
        """`address` is the one that `--host` resolved to."""
        self._settings = settings = pipeline.settings
        self._closing = asyncio.Event()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
        self._server = server = grpc.aio.server(options=_options(settings))
        self._calls = calls = Calls(pipeline, guard, address)
        for name, service in ((INFERENCE, InferenceService), (HEALTH, HealthService)):
            handlers = service(pipeline, calls, self._closing).handlers()
            if infer := handlers.pop("ModelInfer", None):  # a queue of its own, for probes to pass
                server.add_registered_method_handlers(name, {"ModelInfer": infer})
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        host = f"[{address}]" if ":" in address else address
        wanted = f"{host}:{settings.grpc_port}"
        try:
            if settings.ssl_certfile:
                port = server.add_secure_port(wanted, _credentials(settings))
            else:
                port = server.add_insecure_port(wanted)
        except RuntimeError:
            cure = "choose another --grpc-port"
            cure += ", or check the --ssl files" if settings.ssl_certfile else ""
            raise GemmserveError(f"cannot serve gRPC on {wanted}; {cure}") from None
        self.target, self._port = f"{host}:{port}", port

    async def start(self) -> None:
        await self._server.start()
        self._watcher = asyncio.create_task(end_stalled(self._calls.rpcs, self._port))

    async def drain(self) -> None:
        await asyncio.sleep(self._settings.shutdown_delay)
        self._closing.set()
        await self._server.stop(self._settings.shutdown_timeout)
        self._watcher.cancel()


def _is_a_fault(record: logging.LogRecord) -> bool:
    """grpcio logs an error, with a traceback, when a client leaves just as it is answered."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _options(settings: ServerSettings) -> list[tuple[str, int]]:
    options = {
        "so_reuseport": 0,  # or a second server would share the port, and nobody would know
        "max_receive_message_length": settings.grpc_limit,
        "per_message_decompression": 0,  # see compression.py
        "max_concurrent_streams": _RPCS_PER_CONNECTION,
        "server.max_pending_requests": _MOST_UNSEEN,
        "server.max_pending_requests_hard_limit": _MOST_UNSEEN,
        "experimental.tcp_max_read_buffer_size": _READ_AHEAD,
        "max_metadata_size": settings.max_header_size,
        "absolute_max_metadata_size": settings.max_header_size,
        "server_handshake_timeout_ms": settings.stall_timeout * 1000,
        "max_connection_idle_ms": settings.idle_timeout * 1000,
        "keepalive_time_ms": _PING_EVERY * 1000,
        "http2.max_ping_strikes": 0,  # clients may ping as often as they like
        # Probing would widen the window of every waiting request, and so their memory.
        "http2.bdp_probe": 0,
        "http2.lookahead_bytes": WINDOW,
        "http2.max_frame_size": _LARGEST_FRAME,
        "enable_channelz": 0,
    }
    return [(f"grpc.{name}", min(int(value), _LARGEST_OPTION)) for name, value in options.items()]


def _credentials(settings: ServerSettings) -> Any:
    assert settings.ssl_certfile
    chain, authorities = settings.ssl_certfile.read_bytes(), settings.ssl_ca_certs
    key = settings.ssl_keyfile.read_bytes() if settings.ssl_keyfile else chain
    roots = authorities.read_bytes() if authorities else None
    return grpc.ssl_server_credentials([(key, chain)], roots, require_client_auth=bool(roots))
