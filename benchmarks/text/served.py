"""What HTTP costs when many clients each send one short text."""

from __future__ import annotations

import asyncio
import base64
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import uvloop
from typer import Option

from benchmarks.harness.server import (
    CLIENT_CORE,
    HOST,
    SERVER_CORE,
    Server,
    free_port,
    running,
    server,
)
from benchmarks.serving.raw_http import Connection, http_request
from benchmarks.text import corpus, ours
from benchmarks.text.references import MINILM
from gemmserve import Engine
from gemmserve.kernels.buffers import Array

_CLIENTS = 32
_QUIET = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


def _vector(answer: bytes) -> Array:
    return np.frombuffer(base64.b64decode(json.loads(answer)["data"][0]["embedding"]), np.float32)


async def _load(served: Server, requests: list[bytes], seconds: float) -> tuple[float, Array]:
    """Texts a second, and the embeddings of the first few."""
    numbers, answers = itertools.count(), dict[int, bytes]()

    async def client() -> None:
        with closing(Connection(served)) as connection:
            while time.perf_counter() < start + seconds:
                number = next(numbers)
                answer = await connection.ask(requests[number % len(requests)])
                assert answer.status == 200, answer
                answers[number] = answer.body

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    rate = len(answers) / (time.perf_counter() - start)
    return rate, np.stack([_vector(answers[number]) for number in range(_CLIENTS)])


def _rate(embed: Callable[[], Array], seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(embed())
    return count / elapsed


@contextmanager
def _infinity(program: Path, name: str, like: Server, core: int | None) -> Iterator[Server]:
    port = free_port()
    command = [str(program), "v2", f"--model-id={MINILM.folder}", f"--served-model-name={name}"]
    command += [f"--host={HOST}", f"--port={port}", "--url-prefix=/v1", "--device=cpu"]
    command += ["--log-level=warning", "--no-bettertransformer", "--no-model-warmup"]
    with running(command, port, "/health", core, _QUIET, Path(program).parent) as pid:
        yield replace(like, port=port, pid=pid)


def http(
    threads: int = 1,
    one_core: Annotated[bool, Option(help="For all of the server, its Python included.")] = True,
    rounds: int = 9,
    seconds: float = 1,
    infinity: Annotated[Path | None, Option(help="An infinity_emb to time as well.")] = None,
) -> None:
    """32 clients with one short text each, beside our own Engine on the same texts in one call."""
    texts = [" ".join(one.split()[:10]) for one in corpus.paragraphs()[:256]]
    core = SERVER_CORE if one_core and threads == 1 else None
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(store=ours.STORE, devices="cpu", threads=threads))
        name = ours.stored(engine, MINILM.name, MINILM.folder)
        bodies = ({"model": name, "input": text, "encoding_format": "base64"} for text in texts)
        requests = [http_request("POST /v1/embeddings", json.dumps(b).encode()) for b in bodies]
        ours_served = stack.enter_context(
            server(f"--threads={threads}", store=ours.STORE, core=core)
        )
        servers = {"gemmserve": ours_served}
        if infinity:
            servers["Infinity"] = stack.enter_context(_infinity(infinity, name, ours_served, core))
        if core is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        expected, rates = engine.embed(name, texts)[:_CLIENTS], defaultdict[str, list[float]](list)
        for _ in range(rounds):
            if core is not None:  # cores differ, so the Engine gets the server's
                os.sched_setaffinity(0, {core})
            rates["Engine"].append(_rate(lambda: engine.embed(name, texts), seconds))
            if core is not None:
                os.sched_setaffinity(0, {CLIENT_CORE})
            for title, served in servers.items():
                rate, vectors = uvloop.run(_load(served, requests, seconds))
                np.testing.assert_allclose(
                    vectors, expected, 0, 0 if served is ours_served else 0.02
                )
                rates[title].append(rate)
    for (
        title,
        each,
    ) in rates.items():  # speed drifts, so ratios are taken within a round
        ratio = np.median(np.divide(each, rates["Engine"]))
        print(f"{title:<10} {np.median(each):8.0f} texts a second {ratio:6.2f}× the Engine")
