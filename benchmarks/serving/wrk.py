"""One request, checked once and then repeated by wrk."""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.server import CLIENT_CORE

_SCRIPT = """wrk.method = "POST"
wrk.body = io.open("{body}", "rb"):read("*a")
{headers}
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50),
        errors.status + errors.read + errors.write + errors.connect)
end
"""


@dataclass(frozen=True)
class Target:
    url: str
    body: bytes
    read: Callable[[bytes], Any]  # the numbers in an answer
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})

    def check(self, expected: NDArray[Any]) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url, self.body, self.headers)) as answer:
            got = np.reshape(self.read(answer.read()), expected.shape)
        np.testing.assert_allclose(got, expected, atol=1e-2 if expected.dtype.kind == "f" else 0)

    def load(self, connections: int, seconds: int) -> tuple[float, float]:
        """Requests a second, and the median microseconds of one."""
        with tempfile.TemporaryDirectory() as name:
            body, script = Path(name, "body"), Path(name, "script.lua")
            body.write_bytes(self.body)
            headers = (
                f"wrk.headers[{json.dumps(k)}] = {json.dumps(v)}" for k, v in self.headers.items()
            )
            script.write_text(_SCRIPT.format(body=body, headers="\n".join(headers)))
            wrk = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), self.url]
            output = subprocess.check_output(["taskset", "-c", str(CLIENT_CORE), *wrk], text=True)
        rate, median, errors = map(float, output.splitlines()[-1].split())
        if errors:
            raise RuntimeError(f"{self.url} failed under load:\n{output}")
        time.sleep(0.05 + median / 1e6)  # lets it finish the requests that wrk left behind
        return rate, median
