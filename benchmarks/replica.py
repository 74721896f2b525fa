"""What one replica needs, for sizing a fleet: python -m benchmarks.replica [MODEL.onnx ...]"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from gemmserve import Client, Tensor

_CLIENTS = 4


class Replica:
    def __init__(self, port: int, started: float) -> None:
        self.port = port
        self.client = Client(f"http://127.0.0.1:{port}")
        while '"ok"' not in self._get("/health/ready"):
            time.sleep(0.01)
        self.ready_after = time.perf_counter() - started

    def process(self, metric: str) -> float:
        found = re.search(rf"^process_{metric} (\S+)", self._get("/metrics"), re.MULTILINE)
        assert found
        return float(found[1])

    def report(self, load: str, request: Callable[[], object] | None, seconds: float) -> None:
        cost = "| "
        if request is not None:
            request()
            before, end = self.process("cpu_seconds_total"), time.perf_counter() + seconds
            with ThreadPoolExecutor(_CLIENTS) as threads:
                count = sum(threads.map(_repeat, [request] * _CLIENTS, [end] * _CLIENTS))
            used = self.process("cpu_seconds_total") - before
            cost = f"{1000 * used / count:.3g} ms | {count / used:.0f}"
        memory = self.process("resident_memory_bytes") / 1e6
        print(f"| {load} | {cost} | {memory:.0f} MB | {self.ready_after:.1f} s |", flush=True)

    def _get(self, path: str) -> str:
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()


def _repeat(request: Callable[[], object], end: float) -> int:
    count = 0
    while time.perf_counter() < end:
        request()
        count += 1
    return count


@contextmanager
def replica(store: str, preload: str = "") -> Iterator[Replica]:
    flags = ["--port=0", "--devices=cpu", "--threads=1", f"--store={store}", f"--preload={preload}"]
    command, started = [sys.executable, "-m", "gemmserve", "serve", *flags], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if found := re.search(r'"url":"[^"]+:(\d+)"', line):
                    yield Replica(int(found[1]), started)
                    return
            raise SystemExit(f"the server did not start: {line}")
        finally:
            process.kill()


def measure(store: str, models: list[Path], seconds: float) -> None:
    random = np.random.default_rng(0)
    print("| Load | CPU time a request | Requests a core-second | Memory | Ready after |")
    print("|---|---|---|---|---|")
    with replica(store) as idle:
        idle.report("none", None, seconds)
        weights = random.integers(-127, 128, (1024, 1024), np.int8)
        idle.client.weights.put("sizing", Tensor(weights, 0.01))
        for path in models:
            idle.client.models.put(path.stem, path)
    with replica(store, "sizing") as one:
        output = {"dtype": "uint8", "scale": 1, "zero_point": 128}
        for rows in (1, 256):
            a = Tensor(random.integers(0, 256, (rows, 1024), np.uint8), 0.02, 128)
            request = partial(one.client.gemm, a, "sizing", output=output)
            one.report(f"int8 `/gemm`, {rows} × 1024 × 1024", request, seconds)
    for path in models:
        with replica(store, path.stem) as one:
            inputs = {
                name: random.random(np.abs(spec.shape)).astype(spec.dtype)
                for name, spec in one.client.models.describe(path.stem).inputs.items()
            }
            one.report(path.name, partial(one.client.infer, path.stem, inputs), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="each is sent one sample at a time")
    parser.add_argument("--store", help="a store for scratch use; by default a temporary folder")
    parser.add_argument("--seconds", type=float, default=3, help="for each load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(options.store or folder, options.models, options.seconds)


if __name__ == "__main__":
    main()
