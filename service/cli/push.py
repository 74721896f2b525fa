"""`gemmserve push`: uploads a file to a server's store."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import orjson
import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.files import model_bytes
from gemmserve.engine.safetensors import Bytes
from gemmserve.engine.store.catalog import check_name
from gemmserve.service.client import DEFAULT_URL
from gemmserve.service.transport import Transport


def push(
    name: str,
    file: Annotated[
        Path, typer.Argument(help="A .onnx model, or weights as .npy, .safetensors or JSON.")
    ],
    url: Annotated[str, typer.Option(envvar="GEMMSERVE_URL")] = DEFAULT_URL,
    scale: Annotated[str | None, typer.Option(help="A number, or a JSON list.")] = None,
    zero_point: str | None = None,
    axis: Annotated[int | None, typer.Option(help="What scales are for each index of.")] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 quantizes floats.")] = None,
) -> None:
    """Store a file under NAME, and print its digest. A key is read from GEMMSERVE_API_KEY."""
    given = {"scale": scale, "zero_point": zero_point, "axis": axis, "quantize": quantize}
    query = urlencode({key: value for key, value in given.items() if value is not None})
    if file.suffix.lower() != ".onnx":
        print(_upload(url, f"/weights/{check_name(name)}?{query}", _map(file), name))
    elif query:
        raise GemmserveError("a model takes no quantization options; quantize it beforehand")
    else:
        print(_upload(url, f"/models/{check_name(name)}", model_bytes(file), name))


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise GemmserveError(f"{path} is empty")
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _upload(url: str, path: str, body: Bytes, title: str) -> str:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn())
    transport = Transport(url, os.environ.get("GEMMSERVE_API_KEY"), timeout=600, retries=3)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(body))
        answer = transport.request(
            "PUT", path, [body], progress=lambda sent: bar.update(task, completed=sent)
        )
    transport.close()
    digest: str = orjson.loads(answer)["digest"]
    return digest
