"""Finds the peers that are installed, and holds them to the run's instruction set."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.peers import LIBRARIES, caps
from gemmserve.kernels.cpu import available_isas, processor_name


def installed_libraries(libraries: Iterable[str]) -> dict[str, str]:
    versions = {}
    for library in dict.fromkeys(libraries):
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            print(f"{library} is not installed, so it takes no part.")
    return versions


def set_up(isa: str, wanted: Iterable[str] = LIBRARIES.values(), **shown: object) -> dict[str, Any]:
    """Caps the libraries, none of which may have been loaded yet, and describes the run."""
    libraries, uncapped = installed_libraries(wanted), []
    if isa != available_isas()[0]:
        uncapped = caps.impose(isa, libraries)
    setup = {"processor": processor_name(), "isa": isa, **shown}
    print("; ".join(f"{name}: {value}" for name, value in setup.items()))
    if uncapped:
        print(f"These cannot be capped and use all that the CPU has: {', '.join(uncapped)}.")
    return setup | {"libraries": libraries, "uncapped": uncapped}


def chosen_peers(names: Iterable[str], pattern: str, isa: str) -> list[str]:
    """Those that match, less the forms in bfloat16 where the run lacks that type."""
    has_bfloat16 = isa == available_isas()[0] and "bf16" in Path("/proc/cpuinfo").read_text()
    matching = (name for name in names if re.search(pattern, name))
    return [name for name in matching if has_bfloat16 or "bfloat16" not in name]


def restart_with(variables: Mapping[str, str]) -> None:
    """For NumPy, which has read its settings already. It returns if they were set then."""
    if not variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **variables})
