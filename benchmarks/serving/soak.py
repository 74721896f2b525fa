"""Many mixed requests, each of them checked, while their weights and models are being replaced."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import orjson
import uvloop

from benchmarks.harness.server import Server, server
from benchmarks.serving import real_models
from benchmarks.serving.raw_http import Connection, binary_request, form_request, http_request
from gemmserve import Tensor
from gemmserve.service.wire import media, npy, safetensors

_NAMES, _ROWS = 50, 100  # 5,000 shapes
_VERSIONS = 4  # of each name, in rotation; the last is its absence
_CHANGE_EVERY = 0.1  # seconds


@dataclass
class _Group:
    """What a name holds, all of which an answer must take from one and the same version."""

    changes: list[bytes] = field(repr=False)  # asyncio prints a result, which would take a minute
    acknowledged: int = 0
    begun: int = 0


@dataclass(frozen=True)
class _Case:
    request: bytes
    group: _Group
    answers: list[tuple[int, bytes]]  # by version: the status, and bytes that the answer ends with


def soak(seconds: float = 180, clients: int = 64, seed: int = 0) -> None:
    """Gemm and conv over 5,000 shapes, in three encodings, with bad requests, texts and photos."""
    rng = np.random.default_rng(seed)
    cases = [case for number in range(_NAMES) for case in _cases(f"g{number}", number, rng)]
    with server() as served:
        for name in real_models.NAMES:
            cases += 4 * uvloop.run(_model_cases(served, name))
        uvloop.run(_run(served, cases, seconds, clients, random.Random(seed)))


def _cases(name: str, number: int, rng: np.random.Generator) -> list[_Case]:
    k, n = 8 + 3 * number, 4 + number
    stored = [
        (rng.integers(-128, 128, (k, n), np.int8), rng.integers(-999, 999, n, np.int32))
        for _ in range(_VERSIONS - 1)
    ]
    files = (
        safetensors.encode_weights({"w": Tensor(w), "f": Tensor(w[None, None]), "b": Tensor(b)})
        for w, b in stored
    )
    uploads = [http_request(f"PUT /weights/{name}", b"".join(f), media.SAFETENSORS) for f in files]
    group, cases = _Group([*uploads, http_request(f"DELETE /weights/{name}")]), []
    fields = {"b": f"{name}/w", "bias": f"{name}/b"}
    for rows in range(1, _ROWS + 1):
        a, kind = rng.integers(0, 256, (rows, k), np.uint8), rng.integers(8)
        results = [a.astype(np.int32) @ w + b for w, b in stored]
        answers = [(200, result.tobytes()) for result in results]
        if kind == 0:
            body = orjson.dumps({"a": {"dtype": "uint8", "data": a.tolist()}, **fields})
            request = http_request("POST /gemm", body)
            answers = [(200, orjson.dumps(result.tolist()) + b"}}") for result in results]
        elif kind == 1:
            parts = {"a": b"".join(npy.encode(a))} | {f: v.encode() for f, v in fields.items()}
            request = form_request("POST /gemm", parts)
        elif kind == 2:
            layouts = {"layout": "NHWC", "weights_layout": "HWIO", "bias": f"{name}/b"}
            conv = {"input": a[None, None], "weights": f"{name}/f", **layouts}
            request = binary_request("conv", conv)
        else:
            request = binary_request("gemm", {"a": a, **fields})
        cases.append(_Case(request, group, [*answers, (404, b"")]))
    misfit = binary_request("gemm", {"a": np.ones((1, k + 1), np.uint8), **fields})
    return [
        *cases,
        _Case(misfit, group, [(422, b"")] * (_VERSIONS - 1) + [(404, b"")]),
        _Case(http_request("POST /gemm", b'{"a": [[1'), group, [(400, b"")] * _VERSIONS),
    ]


async def _model_cases(served: Server, name: str) -> list[_Case]:
    """The right answers are those of the idle server, to one request at a time."""
    connection, requests = Connection(served), list(real_models.requests(name))
    bundles = (real_models.bundle(name, version) for version in range(_VERSIONS - 1))
    uploads = [http_request(f"PUT /models/{name}", one, media.SAFETENSORS) for one in bundles]
    answers: dict[bytes, list[tuple[int, bytes]]] = {request: [] for request in requests}
    for upload in uploads:
        await connection.ask(upload)
        for request in requests:
            status, _, answer = await connection.ask(request)
            assert status == 200 and (status, answer) not in answers[request], answer[:400]
            answers[request].append((status, answer))
    group = _Group([*uploads, http_request(f"DELETE /models/{name}")])
    return [_Case(request, group, [*right, (404, b"")]) for request, right in answers.items()]


async def _run(
    served: Server, cases: list[_Case], seconds: float, clients: int, rng: random.Random
) -> None:
    groups = list({id(case.group): case.group for case in cases}.values())
    models, statuses = groups[-len(real_models.NAMES) :], Counter[int]()
    wrong, writer = 0, Connection(served)

    async def change(group: _Group) -> None:
        group.begun += 1
        status, _, answer = await writer.ask(group.changes[group.begun % _VERSIONS])
        assert status == 200, answer
        group.acknowledged = group.begun

    async def keep_changing() -> None:
        while time.monotonic() < end:
            await asyncio.sleep(_CHANGE_EVERY)
            await change(group := rng.choice(groups if rng.random() < 0.9 else models))
            if group.begun % _VERSIONS == _VERSIONS - 1:
                await change(group)  # a name is absent only briefly

    async def keep_asking() -> None:
        nonlocal wrong
        connection = Connection(served)
        while time.monotonic() < end:
            case = rng.choice(cases)
            oldest = case.group.acknowledged
            status, _, answer = await connection.ask(case.request)
            allowed = (case.answers[v % _VERSIONS] for v in range(oldest, case.group.begun + 1))
            if not any(status == code and answer.endswith(tail) for code, tail in allowed):
                wrong += 1
                print("wrong:", answer[:400])
            statuses[status] += 1

    async def report() -> None:
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            print(f"{statuses.total():>9} requests: {served.memory():.1f} MiB", flush=True)

    for group in groups:
        await writer.ask(group.changes[0])
    end = time.monotonic() + seconds
    await asyncio.gather(keep_changing(), report(), *(keep_asking() for _ in range(clients)))
    changes, of_models = (sum(group.begun for group in some) for some in (groups, models))
    print(f"{wrong} wrong; {dict(statuses)}; {changes} changes, {of_models} of them of models")
    if wrong:
        raise SystemExit(1)
