"""`gemmserve compare`: where a stored model departs from another, or from saved tensors."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.fidelity import comparison
from gemmserve.engine.fidelity.comparison import ModelSide, Row, SavedSide
from gemmserve.engine.fidelity.files import TENSOR_SUFFIXES, Loader, open_tensors
from gemmserve.engine.fidelity.samples import SampleReader
from gemmserve.engine.graph.graph import DYNAMIC, held
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.formats import import_model
from gemmserve.engine.quantizer.runner import LIMITS
from gemmserve.engine.settings import EngineSettings
from gemmserve.service.cli.flags import Device, OptionalUrl, Store, flag
from gemmserve.service.cli.progress import announce
from gemmserve.service.client.blocking import Client
from gemmserve.service.settings import read_settings

if TYPE_CHECKING:
    from gemmserve.engine.api.engine import Engine

_WIDEST = 72  # of a column; a .tflite file's names can have hundreds of characters


def compare(
    model: Annotated[str, typer.Argument(help="A stored name.")],
    reference: Annotated[
        str,
        typer.Argument(
            help="Another stored name, or tensors that were saved for the same inputs: .npz, "
            ".safetensors, .npy or a folder of .npy files."
        ),
    ],
    inputs: Annotated[
        list[Path], typer.Argument(help="Images, .npy, .npz or .safetensors, or folders of them.")
    ],
    tolerance: Annotated[
        float, flag("N", "A gap that still agrees, as a share of the range.", min=0)
    ] = 0,
    url: OptionalUrl = None,
    store: Store = None,
    device: Device = "auto",
) -> None:
    """Compare a model with another, or with a runtime's saved tensors.

    It prints each tensor's error and the first that differs, and exits with 1 if any does.
    """
    if url and store:
        raise GemmserveError("a server has its own store; leave out --store or --url")
    if not tolerance < float("inf"):
        raise GemmserveError("--tolerance must be a number such as 1e-4")
    with ExitStack() as stack:
        saved = _saved_tensors(reference, stack)
        host: Client | Engine = Client(url, timeout=600) if url else _engine(store)
        stack.callback(host.close)
        announce("Comparing")
        infos = [host.models.describe(name) for name in [model, reference][: 1 if saved else 2]]
        apart = all(info.batched or _has_fixed_batch(info) for info in infos)
        ours, *others = (_side(host, info, inputs, apart, device, stack) for info in infos)
        if others and len(others[0].samples) != len(ours.samples):
            raise GemmserveError("the models take batches of different sizes; give one input")
        theirs = others[0] if others else SavedSide(saved, len(ours.samples))
        rows = comparison.compare(ours, theirs)
    _print_table(rows)
    partners = {row.partner for row in rows}
    if saved and (alone := [name for name in saved if name not in partners]):
        names = ", ".join(map(shorten, alone[:3])) + ", …" * (len(alone) > 3)
        print(f"The model lacks {len(alone)} of the saved tensors: {names}")
    if not _print_verdict(rows, ours, tolerance):
        raise typer.Exit(1)


def _engine(store: str | None) -> Engine:
    from gemmserve.engine.api.engine import Engine

    settings = read_settings(store=store)
    return Engine(**{name: getattr(settings, name) for name in EngineSettings.model_fields})


def _saved_tensors(reference: str, stack: ExitStack) -> dict[str, Loader]:
    """None at all if it is a model's name, which a folder without tensors may share."""
    path = Path(reference).expanduser()
    is_file = path.suffix.lower() in TENSOR_SUFFIXES
    loaders = open_tensors(path, stack) if path.is_dir() or (is_file and path.exists()) else {}
    if not loaders and (is_file or "/" in reference):
        kinds = "a stored name, .npz, .safetensors, .npy or a folder of .npy files"
        raise GemmserveError(f"there are no tensors in {shorten(reference, 300)}; give {kinds}")
    return loaders


def _has_fixed_batch(info: ModelInfo) -> bool:
    return all(spec.shape[:1] != (DYNAMIC,) for spec in info.inputs.values())


def _side(
    host: Client | Engine,
    info: ModelInfo,
    inputs: list[Path],
    rows_apart: bool,
    device: str,
    stack: ExitStack,
) -> ModelSide:
    if info.text:
        raise GemmserveError(f"{info.name} takes texts; compare is for tensors and images")
    pinned = f"{info.name}@{info.digest}"
    members = bundles.unpack(host.models.get(pinned))  # only the graph knows its tensors' names
    model = import_model({key: held(array) for key, array in members.items()}, LIMITS)
    samples = list(SampleReader(model.graph, info.image, stack, rows_apart).read(inputs))
    return ModelSide(
        model, samples, lambda feed, names: host.infer(pinned, feed, outputs=names, device=device)
    )


def _print_table(rows: list[Row]) -> None:
    lines = [("Tensor", "Shape", "Unequal", "Largest gap", "Error", "")]
    for row in rows:
        found, shape = row.difference, "×".join(map(str, row.shape))
        if row.problem:
            lines.append((row.name, shape, "", "", "", f"not compared: {row.problem}"))
            continue
        notes = [*[f"with {shorten(row.partner)}"] * (row.partner != row.name), *row.notes]
        figures = _share(found.unequal / found.count), f"{found.largest:.3g}", _share(found.error)
        lines.append((row.name, shape, *figures, ", ".join(notes)))
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*lines, strict=True)]
    for name, *cells, note in lines:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        print("  ".join([name.ljust(widths[0]), *padded, note]).rstrip())


def _share(value: float) -> str:
    return f"{100 * value:.3g}%" if value else "0"


def _print_verdict(rows: list[Row], ours: ModelSide, tolerance: float) -> bool:
    """Whether all agree."""
    failed = [row for row in rows if row.problem]
    differing = [row for row in rows if not row.problem and row.differs(tolerance)]
    count = len(ours.samples)
    scope = f"{len(rows)} tensors{f' within {tolerance:g}' * bool(tolerance)}, on {count} input"
    print(f"\nAgreeing: {len(rows) - len(failed) - len(differing)} of {scope}{'s' * (count > 1)}")
    if failed:
        print(f"Not compared: {len(failed)}, the first of which is {failed[0].name}")
    if differing:
        name, found = differing[0].name, differing[0].difference
        print(
            f"First difference: {name}, from {ours.writers.get(name, 'the inputs')}: "
            f"{found.unequal} of {found.count} values, by up to {found.largest:.3g}"
        )
    return not (failed or differing)
