"""What the benchmarks saved in benchmarks/publish/figures."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Case = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
ISAS = {"avx2": "AVX2", "avx512_vnni": "AVX-512 VNNI", "amx": "AMX"}
_MODELS = {"resnet18": "ResNet-18", "resnet50": "ResNet-50"}


def load(name: str) -> dict[str, Case]:
    """By each case's title."""
    cases = json.loads((ROOT / "benchmarks/publish/figures" / f"{name}.json").read_bytes())["cases"]
    return {case.get("case") or _MODELS.get(case["shape"], case["shape"]): case for case in cases}
