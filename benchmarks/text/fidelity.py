"""Our results on the corpus, against those of sentence-transformers or transformers in float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import typer

from benchmarks.text.references import MODELS, Model, matching
from gemmserve import Engine
from gemmserve.engine.importers.options import Precision
from gemmserve.engine.text.card import Fidelity, TextCard
from gemmserve.kernels.buffers import Array

_BOUNDS = {
    "int8": (0.9995, 0.998, 0.05),  # the mean cosine, the worst one, and a score's error
    "float32": (0.999999, 0.999999, 0.0001),
}
_PRECISIONS: tuple[Precision, ...] = ("auto", "int8", "float32")


def measure(model: Model, results: Array) -> Fidelity:
    a, b = results.astype(np.float64), model.reference().astype(np.float64)
    if model.task != "embed":
        return Fidelity(worst_score_error=np.abs(a - b).max())
    cosines = np.sum(a * b, axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return Fidelity(mean_cosine=cosines.mean(), worst_cosine=cosines.min())


def is_faithful(found: Fidelity, precision: str = "int8") -> bool:
    mean, worst, error = _BOUNDS["float32" if precision == "float32" else "int8"]
    if found.worst_score_error is not None:
        return found.worst_score_error <= error
    return (found.mean_cosine or 0) >= mean and (found.worst_cosine or 0) >= worst


def _results(engine: Engine, model: Model, card: TextCard) -> Array:
    if model.task == "embed":
        return engine.embed("model", model.texts)
    rows = (dict(row) for row in engine.classify("model", model.texts))
    return np.array([[row[label] for label in card.labels] for row in rows])


def _cell(found: Fidelity, precision: str) -> str:
    digits = 8 if precision == "float32" else 5
    if found.worst_score_error is not None:
        text = f"±{found.worst_score_error:.{digits - 2}f}"
    else:
        text = f"{found.mean_cosine:.{digits}f} · {found.worst_cosine:.{digits}f}"
    return text if is_faithful(found, precision) else f"**{text}** (fails)"


def _cells(model: Model, precisions: list[Precision], failures: list[str]) -> Iterator[str]:
    known: dict[
        tuple[str, tuple[str, ...]], Fidelity
    ] = {}  # `auto` mostly repeats one of the others
    for precision in precisions:
        with Engine(devices="cpu") as engine:
            engine.models.put("model", model.folder, precision=precision, truncate=True)
            card = engine.models.describe("model").text
            assert card is not None
            if (form := (card.precision, card.widened)) not in known:
                known[form] = measure(model, _results(engine, model, card))
        if precision == "auto":
            yield card.precision + (f", {len(card.widened)} widened" if card.widened else "")
        if precision != "int8" and not is_faithful(known[form], card.precision):
            failures.append(f"{model.name} with {precision}")
        yield _cell(known[form], card.precision)


def fidelity(
    models: Annotated[str, typer.Option(help="Only those that match.")] = "",
    precisions: Annotated[str, typer.Option(help="With commas.")] = ",".join(_PRECISIONS),
) -> None:
    """Prints the table of docs/text.md: mean · worst cosine, or the largest error of a score.

    It fails if `auto` or float32 misses its bound. Forced int8 may.
    """
    chosen = [one for one in _PRECISIONS if one in precisions.split(",")]
    heading = ["Model", *["`auto` chose"] * ("auto" in chosen), *(f"`{one}`" for one in chosen)]
    print(f"| {' | '.join(heading)} |\n{'| --- ' * len(heading)}|")
    failures: list[str] = []
    for model in matching(models, MODELS):
        print(f"| {' | '.join([model.name, *_cells(model, chosen, failures)])} |", flush=True)
    if failures:
        raise SystemExit(f"Not faithful: {', '.join(failures)}.")
