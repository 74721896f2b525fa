"""`gemmserve push`: uploads a file to a server's store."""

from __future__ import annotations

import mmap
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.cli.progress import progress_bar
from gemmserve.service.client import calls
from gemmserve.service.client.blocking import Session
from gemmserve.service.client.endpoint import DEFAULT_URL, Endpoint


def push(
    name: Annotated[str, typer.Argument(help="What requests will call it.")],
    file: Annotated[
        Path,
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="A .onnx model, or weights as .npy, .safetensors or JSON.",
        ),
    ],
    url: Annotated[str, typer.Option(help="The server.")] = DEFAULT_URL,
    scale: Annotated[str | None, typer.Option(help="A number, or a JSON list.")] = None,
    zero_point: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    axis: Annotated[
        int | None, typer.Option(help="The axis that has a scale for each index.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 quantizes floats.")] = None,
) -> None:
    """Upload weights or a model, and print the digest.

    An API key is read from GEMMSERVE_API_KEY.
    """
    given = {"scale": scale, "zero_point": zero_point, "axis": axis, "quantize": quantize}
    if file.suffix.lower() != ".onnx":
        call = calls.put_file("weights", name, [_map(file)], **given)
    elif any(value is not None for value in given.values()):
        raise GemmserveError("a model takes no quantization options; quantize it beforehand")
    else:
        call = calls.put_model(name, file)
    print(_upload(url, call))


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise GemmserveError(f"{path} is empty")
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _upload(url: str, call: calls.Call[str]) -> str:
    from rich.progress import BarColumn, DownloadColumn, TransferSpeedColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    endpoint, size = Endpoint(url, api_key=None, timeout=600, retries=3), call.size
    with progress_bar(*columns) as bar, closing(Session(endpoint)) as session:
        task = bar.add_task("Uploading", total=size)

        def show(sent: int) -> None:
            doing = "Uploading" if sent < size else "The server is checking and storing it"
            bar.update(task, completed=sent, description=doing)

        return session.send(call, progress=show)
