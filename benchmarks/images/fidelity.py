"""How near each model is to its own library's pipeline, from the same files."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.harness import saved
from benchmarks.images import references
from benchmarks.images.references import Results
from benchmarks.peers.libraries import installed_libraries
from gemmserve import Engine
from gemmserve.engine.importers.options import Precision


def results(engine: Engine, name: str) -> Results:
    card = engine.models.describe(name).image
    assert card and card.embedding
    names = [card.embedding, *filter(None, [card.logits])]
    found = engine.infer(name, images=references.photos(), outputs=names)
    embeddings, *logits = (tensor.data for tensor in found.values())
    return Results(embeddings, logits[0] if logits else np.empty((len(embeddings), 0)))


def fidelity(
    models: Annotated[str, Option(help="Only those that match.")] = "",
    backend: Annotated[str, Option(help="Of transformers' resizing, or torchvision.")] = "pil",
    figures: Annotated[Path | None, Option("--json", help="Save every figure.")] = None,
) -> None:
    """Compares float32 and `auto` with transformers and timm, on scikit-image's photos."""
    records, count = [], len(references.photos())
    precisions: tuple[Precision, ...] = ("float32", "auto")
    with Engine(store=references.STORE, devices="cpu") as engine:
        for source in (one for one in references.MODELS if re.search(models, one)):
            # A convolutional network stays in float32 unless it is calibrated.
            for precision in precisions[: 1 if "resnet" in source else 2]:
                name = references.stored(engine, source, precision)
                card = engine.models.describe(name).image
                assert card
                found = references.remembered(source, name, partial(results, engine, name))
                close = references.closeness(found, references.reference(source, backend))
                records.append({"case": f"{source}, {card.precision}", **close._asdict()})
                print(records[-1], "faithful" if close.faithful else "NOT FAITHFUL", flush=True)
    if figures:
        libraries = installed_libraries(("transformers", "timm", "pillow"))
        saved.write(figures, {"photos": count, "libraries": libraries}, records)
