"""Server processes on loopback. gemmserve's is started as a user starts it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from gemmserve import Client

HOST = "127.0.0.1"
SERVER_CORE, CLIENT_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
_START_TIMEOUT = 120  # seconds


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    client: Client
    ready_after: float  # seconds

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def memory(self, measure: str = "VmRSS") -> float:
        """Resident MiB now, or with `VmHWM` at the peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{measure}:")[2].split()[0]) / 1024

    def reset_peak_memory(self) -> float:
        """Returns the resident MiB, from which the peak starts again."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return self.memory()

    def processor_seconds(self) -> float:
        """By Linux's clock for that process. /proc counts in steps of 10 ms."""
        return time.clock_gettime(~self.pid << 3 | 2)


@contextmanager
def server(
    *flags: str, store: Path | str | None = None, core: int | None = None
) -> Iterator[Server]:
    """On the CPU unless a flag names the devices, and by default on an empty store.

    Leaving kills it, with no chance to finish anything.
    """
    port, start = free_port(), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "gemmserve", "serve", f"--port={port}", "--devices=cpu"]
        command += [f"--store={store or scratch}", *flags]
        with (
            running(command, port, "/health/ready", core) as pid,
            Client(f"http://{HOST}:{port}") as client,
        ):
            try:
                yield Server(port, pid, client, time.perf_counter() - start)
            finally:
                os.kill(pid, signal.SIGKILL)


@contextmanager
def running(
    command: Sequence[str],
    port: int,
    ready_path: str,
    core: int | None,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator[int]:
    """The process's id, once `ready_path` answers 200. Leaving stops it."""
    pinning = [] if core is None else ["taskset", "-c", str(core)]
    environment = {**os.environ, **(variables or {})}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*pinning, *command], env=environment, cwd=folder, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + _START_TIMEOUT
            while not _answers(port, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.02)
            yield process.pid
        finally:
            process.terminate()  # so that it ends its own children
            process.wait()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def _answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
