"""What becomes of time and memory when tensors, names, texts or photos grow tenfold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import numpy as np
import typer
import uvloop

from benchmarks.harness.server import Server, server
from benchmarks.serving import real_models
from benchmarks.serving.raw_http import MIB, Connection, http_request
from gemmserve import Tensor

_WEIGHTS = np.ones((64, 64), np.int8)


def _request(served: Server, mebibytes: int) -> None:
    data = Tensor(np.ones((mebibytes, MIB), np.uint8), 1)
    assert served.client.requantize(data, output={"dtype": "int8", "scale": 0.5}).data[-1, -1] == 2


def _json(served: Server, mebibytes: int) -> None:
    body = b'{"input": [%s1]}' % (b"0.12345," * (mebibytes * MIB // 8))
    answer = uvloop.run(Connection(served).ask(http_request("POST /requantize", body)))
    assert answer.status == 200


def _upload(served: Server, mebibytes: int) -> None:
    served.client.weights.put("w", np.ones((4096, mebibytes * 256), np.int8))
    assert served.client.gemm(np.ones((1, 4096), np.uint8), "w").data[0, -1] == 4096


def _names(served: Server, count: int) -> None:
    """Each is stored, used, listed and replaced."""
    client, row = served.client, np.ones((1, 64), np.uint8)
    for number in range(count):
        client.weights.put(f"w{number}", Tensor(_WEIGHTS, 1 + number))
        assert client.gemm(row, f"w{number}").data[0, 0] == 64
    for name in client.weights.list():
        client.weights.put(name, _WEIGHTS)


def _members(served: Server, count: int) -> None:
    served.client.weights.put("g", {f"w{number}": Tensor(_WEIGHTS, 0.5) for number in range(count)})
    group = served.client.weights.get("g")
    assert isinstance(group, dict) and len(group) == count


def _texts(served: Server, count: int) -> None:
    texts = [f"a cat on mat number {number}" for number in range(count)]
    assert len(served.client.embed(_stored(served, "text"), texts)) == count


def _photos(served: Server, count: int) -> None:
    photos = [real_models.photo(0)] * count
    assert len(served.client.embed(_stored(served, "image"), images=photos)) == count


def _stored(served: Server, name: str) -> str:
    if name not in served.client.models.list():
        served.client.models.put(name, real_models.bundle(name, 0))
    return name


_TRIALS: dict[str, tuple[Callable[[Server, int], None], int, str]] = {
    "request": (_request, 25, "MiB"),
    "json": (_json, 3, "MiB"),
    "upload": (_upload, 50, "MiB"),
    "names": (_names, 1000, "names"),
    "members": (_members, 1000, "members"),
    "texts": (_texts, 400, "texts"),
    "photos": (_photos, 12, "photos"),
}


def growth(trials: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 5) -> None:
    """The server's processor time and the rise of its peak memory, at one size and ten times it."""
    for name in trials or _TRIALS:
        trial, size, unit = _TRIALS[name]
        # The sizes take turns, because a machine's speed drifts.
        runs = [[_measure(trial, n) for n in (size, 10 * size)] for _ in range(rounds)]
        (took, grown), (took_10, grown_10) = np.mean(runs, axis=0)
        print(
            f"{name}: {size} to {10 * size} {unit}: {took:.2f} to {took_10:.2f} s "
            f"({took_10 / took:.1f}×), {grown:.0f} to {grown_10:.0f} MiB ({grown_10 / grown:.1f}×)"
        )


def _measure(trial: Callable[[Server, int], None], size: int) -> tuple[float, float]:
    with server("--threads=1") as served:
        trial(served, 1)
        # A virtual machine may hand idle memory back to its host, and the next touch of it is then
        # ten times as slow. That would hit only the larger size, so both start on touched memory.
        np.ones(3072 * MIB, np.uint8)
        seconds, before = served.processor_seconds(), served.reset_peak_memory()
        trial(served, size)
        return served.processor_seconds() - seconds, served.memory("VmHWM") - before
