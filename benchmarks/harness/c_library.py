"""The little C that the benchmarks need, compiled when it is first used."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path


@cache
def library_beside(module_file: str) -> ctypes.CDLL:
    """From the .c file that has the module's name."""
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "library.so"), Path(module_file).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))
