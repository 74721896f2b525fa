"""Models of the real shapes with random weights, to time on a machine that cannot reach the hub."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.harness.kept import kept
from benchmarks.text.references import FOLDER, Model
from gemmserve.engine.text.card import Fidelity

_WEIGHTS, _SHAPES, _FIDELITY = "model.safetensors", "shapes.json", "fidelity.json"


def write_outline(model: Model, outlines: Path, found: dict[str, Fidelity]) -> None:
    """All of its folder but the weights, and how faithful each contender was with those."""
    from safetensors import safe_open

    outline, folder = outlines / model.name, model.folder
    shutil.copytree(folder, outline, ignore=shutil.ignore_patterns(_WEIGHTS), dirs_exist_ok=True)
    with safe_open(folder / _WEIGHTS, "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        shapes = {name: one.get_shape() for name, one in parts.items() if one.get_dtype() == "F32"}
    (outline / _SHAPES).write_text(json.dumps(shapes))
    (outline / _FIDELITY).write_text(json.dumps({k: v.model_dump() for k, v in found.items()}))


def noted_fidelity(model: Model, outlines: Path) -> dict[str, Fidelity]:
    noted = json.loads((outlines / model.name / _FIDELITY).read_bytes())
    return {name: Fidelity(**fields) for name, fields in noted.items()}


def seeded_folder(model: Model, outlines: Path) -> Path:
    from safetensors.numpy import save_file

    def write(folder: Path) -> None:
        shutil.copytree(outlines / model.name, folder)
        rng, weights = np.random.default_rng(0), {}
        for name, shape in json.loads((folder / _SHAPES).read_bytes()).items():
            noise = rng.standard_normal(shape, np.float32) * np.float32(0.03)
            weights[name] = noise + name.endswith("LayerNorm.weight")
        save_file(weights, folder / _WEIGHTS, {"format": "pt"})

    return kept(FOLDER / f"seeded-{model.name}" / "folder", write)
