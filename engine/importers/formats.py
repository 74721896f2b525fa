"""The importers. Each is loaded when a model first needs it, so that an idle server stays small.

A stored model is named tensors, its members. A model of one file has the single member `ALONE`,
which holds that file's bytes. Any other has the member `FORMAT`, which names its importer.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.graph.graph import Graph, lazy
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import ALONE, Record
from gemmserve.kernels.buffers import Array, Constant

FORMAT = "format"
IMPORTERS = {"onnx": "gemmserve.engine.importers.onnx", "text": "gemmserve.engine.importers.hub"}

_LONGEST_FORMAT = 64
_importing = threading.Lock()


class Importer(Protocol):
    """A module of IMPORTERS."""

    def collect(self, path: Path, options: ImportOptions) -> dict[str, Array]:
        """The members to store. It runs on the side of the model's owner, and may open files."""

    def read(self, members: Mapping[str, Constant]) -> Graph:
        """It opens nothing, and trusts nothing. A member can be a constant of the graph."""


def importer(name: str) -> Importer:
    if name not in IMPORTERS:
        raise unsupported(f"the model's format is {shorten(name, 24)!r}; upgrade gemmserve")
    return import_module(IMPORTERS[name])


def import_model(members: Mapping[str, Constant], limits: EngineSettings) -> Model:
    return Model(importer(_format_of(members)).read(members), limits)


def open_model(record: Record, limits: EngineSettings) -> Model:
    """Imports a stored model when it is first used. Its weights stay in the store's file."""
    if record.derived is None:
        members = {
            key: lazy(member.info.dtype, member.info.shape, member.map)
            for key, member in record.members.items()
        }
        with _importing:
            record.derived = record.derived or import_model(members, limits)
    model: Model = record.derived
    return model


def _format_of(members: Mapping[str, Constant]) -> str:
    if ALONE in members:
        return "onnx"
    if FORMAT not in members or members[FORMAT].nbytes > _LONGEST_FORMAT:
        message = "this safetensors file holds weights, not a model; store it under /weights"
        raise GemmserveError(message, "unreadable", "model")
    return members[FORMAT].load().tobytes().decode(errors="replace")
