"""Runs the cases, and compares their digests with those of the NumPy reference."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gemmserve.engine.api.verify.models import models
from gemmserve.engine.api.verify.operators import requests
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.saved import graph_members
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array

KNOWN = Path(__file__).with_name("known.json")


class Runner(Protocol):
    """An `Engine` or a `Client`."""

    @property
    def models(self) -> Any: ...


def differences(runner: Runner, device: str) -> tuple[int, list[str]]:
    """How many results there were, and those that differ, in the order of their steps."""
    known, found = json.loads(KNOWN.read_bytes()), dict(digests(runner, device))
    return len(known), [name for name, digest in known.items() if found.get(name) != digest]


def digests(runner: Runner, device: str) -> Iterator[tuple[str, str]]:
    for name, operator, fields in requests():
        results = getattr(runner, operator)(**fields, device=device)
        tensors = results.values() if isinstance(results, Mapping) else [results]
        yield name, _digest(*(tensor.data for tensor in tensors))
    stored = f"verify-{secrets.token_hex(8)}"
    for name, graph, x in models():
        layers = [node.output for node in graph.nodes if node.output.isprintable()]
        runner.models.put(stored, b"".join(bundles.pack(graph_members(graph))))
        try:
            for layer, result in _layers(runner, stored, device, x, layers):
                yield f"{name}: {layer}", _digest(result)
        finally:
            runner.models.delete(stored)


def _layers(
    runner: Any, model: str, device: str, x: Array, layers: list[str]
) -> Iterator[tuple[str, Array]]:
    def run(x: Array, names: list[str]) -> Mapping[str, Tensor]:
        results: Mapping[str, Tensor] = runner.infer(model, {"x": x}, outputs=names, device=device)
        return results

    results, last = run(x, layers), layers[-1]
    yield from ((layer, results[layer].data) for layer in layers)
    yield "with its steps fused", run(x, [last])[last].data
    yield (
        "in smaller batches",
        np.concatenate([run(part, [last])[last].data for part in (x[:1], x[1:])]),
    )


def _digest(*arrays: Array) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
