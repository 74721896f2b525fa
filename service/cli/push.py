"""`gemmserve push`: uploads weights or a model to a server's store."""

from __future__ import annotations

import mmap
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated, cast

import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.importers.download import hub_id_of
from gemmserve.engine.importers.options import Precision
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.cli.progress import announce, progress_bar
from gemmserve.service.client import calls
from gemmserve.service.client.blocking import Session
from gemmserve.service.client.endpoint import DEFAULT_URL, Endpoint


def push(
    name: Annotated[str, typer.Argument(help="What requests will call it.")],
    source: Annotated[
        str,
        typer.Argument(
            help="A text model's folder or hub id (owner/name[@revision]), a .onnx model, or "
            "weights as .npy, .safetensors or JSON."
        ),
    ],
    url: Annotated[str, typer.Option(help="The server.")] = DEFAULT_URL,
    precision: Annotated[
        str, typer.Option(help="Of a text model: int8, float32, or auto for int8 where faithful.")
    ] = "auto",
    truncate: Annotated[
        bool, typer.Option("--truncate", help="A text model cuts texts that are over its limit.")
    ] = False,
    scale: Annotated[str | None, typer.Option(help="A number, or a JSON list.")] = None,
    zero_point: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    axis: Annotated[
        int | None, typer.Option(help="The axis that has a scale for each index.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 quantizes floats.")] = None,
) -> None:
    """Upload weights or a model, and print the digest.

    A text model is fetched and converted here. An API key is read from GEMMSERVE_API_KEY.
    """
    if hub_id_of(name):
        raise GemmserveError(f"{name} is not a valid name; a name comes first, and has no /")
    given = {"scale": scale, "zero_point": zero_point, "axis": axis, "quantize": quantize}
    path = Path(source).expanduser()
    with closing(Session(Endpoint(url, api_key=None, timeout=600, retries=3))) as session:
        if path.is_file() and path.suffix.lower() != ".onnx":
            if truncate or precision != "auto":
                raise GemmserveError("--precision and --truncate are for a folder or a hub id")
            call = calls.put_file("weights", name, [_map(path)], **given)
        elif (path.exists() or hub_id_of(source)) and any(
            one is not None for one in given.values()
        ):
            raise GemmserveError(
                "a model takes no quantization options; a text model has --precision"
            )
        else:
            session.send(calls.devices())  # a wrong URL or key should show before the long work
            announce("Reading and converting the model")
            call = calls.put_model(
                name, source, precision=cast(Precision, precision), truncate=truncate
            )
        print(_upload(session, call))


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise GemmserveError(f"{path} is empty")
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _upload(session: Session, call: calls.RemoteCall[str]) -> str:
    from rich.progress import BarColumn, DownloadColumn, TransferSpeedColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    size = call.size
    with progress_bar(*columns) as bar:
        task = bar.add_task("Uploading", total=size)

        def show(sent: int) -> None:
            doing = "Uploading" if sent < size else "The server is checking and storing it"
            bar.update(task, completed=sent, description=doing)

        return session.send(call, progress=show)
