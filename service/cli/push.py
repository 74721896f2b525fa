"""`gemmserve push`: uploads weights or a model to a server's store."""

from __future__ import annotations

import mmap
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.importers.download import hub_id_of
from gemmserve.engine.importers.options import MIN_FIDELITY, ImportFields, ImportOptions, Precision
from gemmserve.engine.importers.sources import is_model_file
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.cli.progress import announce, printing_log, progress_bar
from gemmserve.service.client import calls
from gemmserve.service.client.blocking import Session
from gemmserve.service.client.endpoint import DEFAULT_URL, Endpoint


def _for_images(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Images", show_default=False)


def push(
    name: Annotated[str, typer.Argument(help="What requests will call it.")],
    source: Annotated[
        str,
        typer.Argument(
            help="A model's folder or hub id (owner/name[@revision]), a .onnx or .tflite model, "
            "a model that was downloaded from a server, or weights as .npy, .safetensors or JSON."
        ),
    ],
    url: Annotated[str, typer.Option(help="The server.")] = DEFAULT_URL,
    precision: Annotated[
        str, typer.Option(help="Of a transformer: int8, float32, or auto for int8 where faithful.")
    ] = "auto",
    truncate: Annotated[
        bool, typer.Option("--truncate", help="A text model cuts texts that are over its limit.")
    ] = False,
    labels: Annotated[
        str | None, _for_images("A file with a class's name on each line, or in JSON.")
    ] = None,
    preprocessor: Annotated[str | None, _for_images("A preprocessor_config.json.")] = None,
    resize: Annotated[
        str | None, _for_images("The shorter side, or HEIGHTxWIDTH. By default, the crop.")
    ] = None,
    crop: Annotated[
        str | None, _for_images("From the centre. By default, the size that the model takes.")
    ] = None,
    interpolation: Annotated[
        str | None, _for_images("bilinear (the default), bicubic, lanczos or nearest.")
    ] = None,
    channels: Annotated[str | None, _for_images("rgb (the default), bgr or grey.")] = None,
    rescale: Annotated[
        str | None, _for_images("Multiplies pixels first. By default 1/255.")
    ] = None,
    mean: Annotated[str | None, _for_images("Such as 0.5, or 0.485,0.456,0.406.")] = None,
    std: Annotated[str | None, _for_images("Such as 0.5, or 0.229,0.224,0.225.")] = None,
    calibrate: Annotated[
        str | None,
        typer.Option(help="Quantizes a float32 model on these: a folder of images, .npy or .npz."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, typer.Option(help="A layer that --calibrate leaves alone. Repeat it.")
    ] = None,
    min_fidelity: Annotated[
        float, typer.Option(help="Under this, --calibrate refuses the model.")
    ] = MIN_FIDELITY,
    scale: Annotated[str | None, typer.Option(help="A number, or a JSON list.")] = None,
    zero_point: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    axis: Annotated[
        int | None, typer.Option(help="The axis that has a scale for each index.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 quantizes floats.")] = None,
) -> None:
    """Upload weights or a model, and print the digest.

    A hub model is fetched and converted here. An API key is read from GEMMSERVE_API_KEY.
    """
    if hub_id_of(name):
        raise GemmserveError(f"{name} is not a valid name; a name comes first, and has no /")
    given = {"scale": scale, "zero_point": zero_point, "axis": axis, "quantize": quantize}
    options = ImportFields(
        precision=cast(Precision, precision),
        truncate=truncate,
        labels=labels,
        preprocessor=preprocessor,
        resize=resize,
        crop=crop,
        interpolation=interpolation,
        channels=channels,
        rescale=rescale,
        mean=mean,
        std=std,
        calibrate=calibrate,
        keep_float=keep_float or None,
        min_fidelity=min_fidelity,
    )
    path = Path(source).expanduser()
    with closing(Session(Endpoint(url, api_key=None, timeout=600, retries=3))) as session:
        if path.is_file() and not is_model_file(path):
            for flag in ImportOptions.of(options).given(options):
                flag = flag.replace("_", "-")
                raise GemmserveError(f"--{flag} is for a model or a hub id, and not for weights")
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
            with printing_log():
                call = calls.put_model(name, source, **options)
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
