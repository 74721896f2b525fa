"""`gemmserve push`: uploads a file to a server's store."""

from __future__ import annotations

import mmap
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.safetensors import Bytes
from gemmserve.service.client import calls
from gemmserve.service.client.http import DEFAULT_URL, Server
from gemmserve.service.client.transport import Transport


def push(
    name: str,
    file: Annotated[
        Path,
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="A .onnx model, or weights as .npy, .safetensors or JSON.",
        ),
    ],
    url: Annotated[str, typer.Option(envvar="GEMMSERVE_URL")] = DEFAULT_URL,
    scale: Annotated[str | None, typer.Option(help="A number, or a JSON list.")] = None,
    zero_point: str | None = None,
    axis: Annotated[int | None, typer.Option(help="What scales are for each index of.")] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 quantizes floats.")] = None,
) -> None:
    """Store a file under NAME, and print its digest. A key is read from GEMMSERVE_API_KEY."""
    given = {"scale": scale, "zero_point": zero_point, "axis": axis, "quantize": quantize}
    if file.suffix.lower() != ".onnx":
        call = calls.put_file("weights", name, [_map(file)], **given)
    elif any(value is not None for value in given.values()):
        raise GemmserveError("a model takes no quantization options; quantize it beforehand")
    else:
        call = calls.put_model(name, file)
    print(_upload(url, call, name))


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise GemmserveError(f"{path} is empty")
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _upload(url: str, call: calls.Call[str], title: str) -> str:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, closing(Transport(Server(url, api_key=None, timeout=600, retries=3))) as transport:
        task = bar.add_task("", total=sum(map(len, call.body)))
        return transport.send(call, progress=lambda sent: bar.update(task, completed=sent))
