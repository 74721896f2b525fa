"""Files and models that are slow to make, and so are kept from run to run."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gemmserve import Engine
from gemmserve.engine import importers


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """One that was interrupted does not count."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_name(f"{os.getpid()}-{path.name}"))
        partial.rename(path)
    return path


def kept_model(engine: Engine, title: str, source: Path | str, **options: Any) -> str:
    """Its name in the engine's store. A change to the importers gives it a new one."""
    code = sorted(Path(importers.__file__).parent.rglob("*.py"))
    name = f"{title}-{hashlib.sha256(b''.join(map(Path.read_bytes, code))).hexdigest()[:8]}"
    if name not in engine.models.list():
        engine.models.put(name, source, **options)
    return name
