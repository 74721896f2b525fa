"""`gemmserve embed`: the texts of a file as the rows of a .npy file, with or without a server."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from numpy.lib import format as npy_format

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.importers.download import hub_id_of
from gemmserve.kernels.buffers import Array
from gemmserve.service.cli.flags import Device, OptionalUrl, Store, flag
from gemmserve.service.cli.progress import announce, progress_bar
from gemmserve.service.cli.text_file import Line, at_line, read_texts
from gemmserve.service.client import text_calls
from gemmserve.service.client.blocking import Session
from gemmserve.service.client.endpoint import Endpoint
from gemmserve.service.settings import read_settings

Embedder = tuple[str, Callable[[Sequence[str]], Array]]  # `name@digest`, and what runs that

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 16


def embed(
    model: Annotated[
        str, typer.Argument(help="A stored name or a hub id. Without --url, also a folder.")
    ],
    file: Annotated[Path, typer.Argument(help="UTF-8, with a text or a JSON object on each line.")],
    output: Annotated[Path, flag("FILE", "The .npy file to write.", "--output", "-o")],
    field: Annotated[
        str | None, flag("NAME", "The field that holds the text, in JSON Lines.")
    ] = None,
    url: OptionalUrl = None,
    store: Store = None,
    prompt_name: Annotated[str | None, flag("NAME", "One of the model's prompts.")] = None,
    dimensions: Annotated[int | None, flag("N", "Keep only so many.")] = None,
    normalize: Annotated[bool | None, typer.Option(help="By default, as the model does.")] = None,
    truncate: Annotated[
        bool | None, typer.Option(help="Cut texts that are over the model's limit.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Embed each line of a file, and print the model's digest."""
    if url and store:
        raise GemmserveError("a server has its own store; leave out --store or --url")
    size = file.stat().st_size
    if output.exists() and (not output.is_file() or output.samefile(file)):
        raise GemmserveError(f"{output} cannot be replaced; name another file with -o")
    options = {"prompt_name": prompt_name, "truncate": truncate, "device": device}
    shaping = {"dimensions": dimensions, "normalize": normalize}
    opened = (
        _remote(url, model, options | shaping) if url else _local(store, model, options, shaping)
    )
    with _replacing(output) as partial, opened as (pinned, run):
        batches = _with_progress(_batches(read_texts(file, field)), size)
        with closing(batches):
            if not _write_rows(partial, (_embed(run, batch, file) for batch in batches)):
                raise GemmserveError(f"{file} holds no texts")
    print(pinned)


@contextmanager
def _remote(url: str, model: str, options: dict[str, Any]) -> Iterator[Embedder]:
    with closing(Session(Endpoint(url, api_key=None, timeout=600, retries=8))) as session:
        pinned = session.send(text_calls.pin(model))
        yield pinned, lambda texts: session.send_all(text_calls.embed(pinned, texts, **options))


@contextmanager
def _local(
    store: str | None, model: str, options: dict[str, Any], shaping: dict[str, Any]
) -> Iterator[Embedder]:
    from gemmserve.engine.api.core import Core
    from gemmserve.engine.api.text_model import TextOptions
    from gemmserve.service.pipeline.first_import import default_name, import_once

    settings, path = read_settings(store=store), Path(model).expanduser()
    is_folder = any((path / name).exists() for name in ("config.json", "modules.json"))
    # A folder may have changed since it was last used, so it is not kept.
    with closing(Core(settings.model_copy(update={"store": None} if is_folder else {}))) as core:
        announce("Loading the model")
        if is_folder:
            core.models.put("folder", model)
            model = "folder"
        try:
            found = core.texts.find(model, "embed")
        except GemmserveError as error:
            if error.code != "not_found" or not hub_id_of(model):
                raise
            import_once(core, name := default_name(model), model)
            found = core.texts.find(name, "embed")

        def run(texts: Sequence[str]) -> Array:
            work = found.embed(texts, TextOptions(**options), **shaping)
            core.manager.run(work.job)
            return work.finish()

        yield f"{found.name}@{found.digest}", run


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line.text)
        if len(batch) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _with_progress(batches: Iterable[list[Line]], size: int) -> Generator[list[Line], None, None]:
    """`size` is that of the file, or 0 for a pipe."""
    with progress_bar() as bar:
        task = bar.add_task("Embedding", total=size or None)
        for batch in batches:
            yield batch
            bar.update(task, completed=batch[-1].end, description=f"Line {batch[-1].number}")


def _embed(run: Callable[[Sequence[str]], Array], batch: list[Line], file: Path) -> Array:
    try:
        return run([line.text for line in batch])
    except GemmserveError as error:
        name, _, index = (error.field or "").partition(".")
        if name != "texts" or not index:
            raise
        complaint = str(error).replace(f"{error.field} ", "its text ", 1)
        complaint = complaint.replace("set truncate, or push the model with", "add")
        raise at_line(file, batch[int(index)].number, complaint) from None


def _write_rows(file: IO[bytes], blocks: Iterable[Array]) -> int:
    """Returns their count. NumPy pads a header so that any count fits in its place."""
    count = 0
    for block in blocks:
        count += len(block)
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, block.shape[1])}
        file.seek(0)
        npy_format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(block.tobytes())
    return count


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if all goes well."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise GemmserveError(f"there is no folder {path.parent} to write in")
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
