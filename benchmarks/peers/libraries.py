"""Finds the peers that are installed, and holds them to the run's instruction set."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from benchmarks.peers import LIBRARIES, caps
from gemmserve.kernels.cpu import available_isas, processor_name


def installed_libraries(libraries: Iterable[str] = LIBRARIES.values()) -> dict[str, str]:
    versions = {}
    for library in libraries:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            print(f"{library} is not installed, so it takes no part.")
    return versions


def set_up(options: argparse.Namespace, *shown: str) -> dict[str, Any]:
    """Caps the peers, and describes the run with these options."""
    best = available_isas()[0]
    options.isa = options.isa or best
    libraries = installed_libraries()
    uncapped = [] if options.isa == best else caps.impose(options.isa)
    setup = {"processor": processor_name(), **{name: getattr(options, name) for name in shown}}
    print("; ".join(f"{name}: {value}" for name, value in setup.items()))
    if uncapped:
        print(f"These cannot be capped and use all that the CPU has: {', '.join(uncapped)}.")
    return setup | {"libraries": libraries, "uncapped": uncapped}
