"""Reads a model on its owner's side, where the files that it names may be opened."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.formats import importer
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import UINT8, Array

ModelSource = str | os.PathLike[str] | Bytes


def model_members(source: ModelSource) -> dict[str, Array]:
    """All that is to be stored. Only a path brings along other files."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bundles.unpack(source)
    if not isinstance(source, str | os.PathLike):
        raise invalid("model", "must be the path of an ONNX file, or its bytes; export it first")
    path = Path(source).expanduser()
    if not path.exists():
        raise GemmserveError(f"there is no file {path.absolute()}", "unreadable", "model")
    try:
        if path.is_file():
            with path.open("rb") as file:
                if bundles.is_bundle(file.read(64)):
                    return bundles.unpack(np.memmap(path, UINT8, "r").data)
            bundles.check_file_size(path.stat().st_size)
        return importer("onnx").collect(path)
    except OSError as error:
        complaint = f"{path} cannot be read: {shorten(str(error), 300)}"
        raise GemmserveError(complaint, "unreadable", "model") from None


def model_pieces(source: ModelSource) -> list[Bytes]:
    """The body of an upload."""
    return bundles.pack(model_members(source))
