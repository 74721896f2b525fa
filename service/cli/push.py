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
from gemmserve.service.cli.flags import Url, flag
from gemmserve.service.cli.progress import announce, printing_log, progress_bar
from gemmserve.service.client import calls
from gemmserve.service.client.blocking import Session
from gemmserve.service.client.endpoint import DEFAULT_URL, Endpoint


def _for_images(placeholder: str, text: str) -> Any:
    return flag(placeholder, f"Images: {text[0].lower()}{text[1:]}")


def push(
    name: Annotated[str, typer.Argument(help="What requests will call it.")],
    source: Annotated[
        str,
        typer.Argument(
            help="A model's folder or hub id (owner/name[@revision]), a .onnx or .tflite model, "
            "a model that was downloaded from a server, or weights as .npy, .safetensors or JSON."
        ),
    ],
    url: Url = DEFAULT_URL,
    precision: Annotated[
        str,
        flag(
            "NAME", "Of a transformer or --calibrate: auto (int8 where faithful), int8 or float32."
        ),
    ] = "auto",
    truncate: Annotated[
        bool, typer.Option("--truncate", help="A text model cuts texts that are over its limit.")
    ] = False,
    labels: Annotated[
        str | None, _for_images("FILE", "A file of the classes' names, one a line or in JSON.")
    ] = None,
    preprocessor: Annotated[str | None, _for_images("FILE", "A preprocessor_config.json.")] = None,
    resize: Annotated[
        str | None, _for_images("SIZE", "The shorter side, or HEIGHTxWIDTH. By default, the crop.")
    ] = None,
    crop: Annotated[
        str | None,
        _for_images(
            "SIZE", "The part to keep, from the centre. By default, the size that the model takes."
        ),
    ] = None,
    interpolation: Annotated[
        str | None,
        _for_images("NAME", "bilinear (the default), bicubic, lanczos, nearest, box or hamming."),
    ] = None,
    channels: Annotated[str | None, _for_images("NAME", "rgb (the default), bgr or grey.")] = None,
    rescale: Annotated[
        str | None, _for_images("N", "Multiplies pixels first. By default 1/255.")
    ] = None,
    mean: Annotated[
        str | None, _for_images("N[,N,N]", "What is then subtracted, as 0.5 or 0.485,0.456,0.406.")
    ] = None,
    std: Annotated[
        str | None, _for_images("N[,N,N]", "What then divides, as 0.5 or 0.229,0.224,0.225.")
    ] = None,
    calibrate: Annotated[
        str | None,
        flag("INPUTS", "Quantizes a float32 model on these: a folder of images, .npy or .npz."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, flag("LAYER", "A layer that --calibrate leaves alone. Repeat it.")
    ] = None,
    min_fidelity: Annotated[
        float, flag("N", "Under this, --calibrate refuses the model.")
    ] = MIN_FIDELITY,
    scale: Annotated[str | None, flag("N", "Weights: a number, or a JSON list.")] = None,
    zero_point: Annotated[str | None, flag("N", "Weights: a number, or a JSON list.")] = None,
    axis: Annotated[
        int | None, flag("N", "Weights: the axis that has a scale for each index.")
    ] = None,
    quantize: Annotated[str | None, flag("int8", "Weights: stores floats as int8.")] = None,
) -> None:
    """Upload a model or weights to a server, and print the digest.

    A model is fetched and converted here, and replaces what the name held.

    \b
      gemmserve push resnet microsoft/resnet-50
      gemmserve push mine model.tflite --labels classes.txt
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
            for option in ImportOptions.of(options).given(options):
                option = option.replace("_", "-")
                raise GemmserveError(f"--{option} is for a model or a hub id, and not for weights")
            call = calls.put_file("weights", name, [_map(path)], **given)
        elif (path.exists() or hub_id_of(source)) and any(
            one is not None for one in given.values()
        ):
            raise GemmserveError(
                "a model takes no quantization options; use --precision or --calibrate"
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
