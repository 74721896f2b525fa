"""The importers. Each is loaded when a model first needs it, so that an idle server stays small.

A stored model is named tensors, its members. A model of one file has the single member `ALONE`,
which holds that file's bytes. Any other has the member `FORMAT`, which names its importer. If such
a file has other members beside it, it is `model.FORMAT`.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.graph.graph import Graph, held, lazy
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.images.front import ModelWithImages
from gemmserve.engine.images.stored import image_card
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import ALONE, Record
from gemmserve.kernels.buffers import UINT8, Array, Constant

FORMAT = "format"
IMPORTERS = {
    "graph": "gemmserve.engine.importers.saved",
    "onnx": "gemmserve.engine.importers.onnx",
    "text": "gemmserve.engine.importers.hub",
    "tflite": "gemmserve.engine.importers.tflite",
}

_LONGEST_FORMAT = 64
_importing = threading.Lock()


class Importer(Protocol):
    """A module of IMPORTERS. That of our own graphs has no files to collect."""

    def collect(self, path: Path, options: ImportOptions) -> dict[str, Array]:
        """The members to store. It runs on the side of the model's owner, and may open files."""

    def read(self, members: Mapping[str, Constant]) -> Graph:
        """It opens nothing, and trusts nothing. A member can be a constant of the graph."""


def importer(name: str) -> Importer:
    if name not in IMPORTERS:
        raise unsupported(f"the model's format is {shorten(name, 24)!r}; upgrade gemmserve")
    return import_module(IMPORTERS[name])


def read_graph(members: Mapping[str, Constant]) -> Graph:
    """As its importer gives it: before any pass, and without preprocessing."""
    name = _format_of(members)
    file = members.get(f"model.{name}")
    return importer(name).read({**members, ALONE: file} if file else members)


def import_model(members: Mapping[str, Constant], limits: EngineSettings) -> Model:
    graph, card = read_graph(members), image_card(members)
    return ModelWithImages(graph, card, limits) if card else Model(graph, limits)


def as_bundle(members: dict[str, Array]) -> dict[str, Array]:
    """The same model in a form to which members can be added."""
    if ALONE not in members:
        return members
    name = _format_of({ALONE: held(members[ALONE])})
    return {FORMAT: np.frombuffer(name.encode(), UINT8), f"model.{name}": members[ALONE]}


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


def is_tflite(start: bytes | Array) -> bool:
    return bytes(start[4:8]) == b"TFL3"


def _format_of(members: Mapping[str, Constant]) -> str:
    if ALONE in members:
        return "tflite" if is_tflite(members[ALONE].source()) else "onnx"
    if FORMAT not in members or members[FORMAT].nbytes > _LONGEST_FORMAT:
        message = "this safetensors file holds weights, not a model; store it under /weights"
        raise GemmserveError(message, "unreadable", "model")
    return members[FORMAT].load().tobytes().decode(errors="replace")
