"""What the benchmarks saved in benchmarks/publish/figures."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

Case = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
ISAS = {"avx2": "AVX2", "avx512_vnni": "AVX-512 VNNI", "amx": "AMX"}
_FIGURES = ROOT / "benchmarks/publish/figures"
_TEXT_MODELS = {"all-MiniLM-L6-v2": "MiniLM", "all-mpnet-base-v2": "MPNet"}
_MODELS = {"resnet18": "ResNet-18", "resnet50": "ResNet-50"}


def load(name: str) -> dict[str, Case]:
    """By each case's title."""
    cases = json.loads((_FIGURES / f"{name}.json").read_bytes())["cases"]
    return {case.get("case") or _MODELS.get(case["shape"], case["shape"]): case for case in cases}


def text_runs() -> dict[tuple[str, int], dict[str, Case]]:
    """Those that were saved, by instruction set and threads."""
    runs = {}
    for isa, threads in itertools.product(ISAS, (1, 2, 16)):
        if (_FIGURES / f"text-{isa}-{threads}.json").exists():
            cases = load(f"text-{isa}-{threads}")
            titles = (title.split(", ") for title in cases)
            short = (f"{_TEXT_MODELS[model]}, {case}" for model, case in titles)
            runs[isa, threads] = dict(zip(short, cases.values(), strict=True))
    return runs
