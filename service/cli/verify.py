"""`gemmserve verify`."""

from __future__ import annotations

from collections.abc import Iterator

import typer

from gemmserve.engine.api.engine import Engine
from gemmserve.engine.errors import GemmserveError
from gemmserve.kernels.cpu import available_isas
from gemmserve.service.cli.flags import OptionalUrl
from gemmserve.service.client.blocking import Client


def verify(url: OptionalUrl = None) -> None:
    """Check that every device gives the known bytes.

    It runs seeded operators and models on each device and instruction set, and fails if any result
    differs. A server must let you store models.
    """
    from gemmserve.engine.api.verify.digests import differences  # no other command needs graphs

    failed = False
    for runner, device in _on_server(url) if url else _on_this_machine():
        print(f"{device['id']:<10}{device['path']:<14}", end="", flush=True)
        try:
            count, wrong = differences(runner, device["id"])
        except GemmserveError as error:
            wrong = [verdict := f"FAILED: {error}"]
        else:
            verdict = f"all {count} results are right"
            if wrong:
                verdict = f"{len(wrong)} of {count} results DIFFER, and the first is {wrong[0]!r}"
        print(verdict)
        failed |= bool(wrong)
    if failed:
        raise typer.Exit(1)


def _on_server(url: str) -> Iterator[tuple[Engine | Client, dict[str, str]]]:
    with Client(url) as client:
        yield from ((client, device) for device in client.devices()["devices"])


def _on_this_machine() -> Iterator[tuple[Engine | Client, dict[str, str]]]:
    for isa in available_isas():
        with Engine(devices="cpu", cpu_isa=isa) as engine:
            yield engine, engine.devices()["devices"][0]
    with Engine(devices="cpu,opencl") as engine:
        found = engine.devices()
        yield from ((engine, device) for device in found["devices"][1:])
    if "no_gpu" in found:
        print(found["no_gpu"])
