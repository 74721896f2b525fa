"""Reads a model on its owner's side, where the files that it names may be opened.

What only some models need is imported when it is used, so that an idle server stays small.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.download import download, hub_id_of
from gemmserve.engine.importers.formats import FORMAT, IMPORTERS, importer, is_tflite
from gemmserve.engine.importers.options import IMAGE_OPTIONS, ImportOptions
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.kernels.buffers import UINT8, Array

ModelSource = str | os.PathLike[str] | Bytes

MODEL_SUFFIXES = ".onnx", ".tflite", ".lite"
_DEFAULTS = ImportOptions()


def model_members(source: ModelSource, options: ImportOptions = _DEFAULTS) -> dict[str, Array]:
    """All that is to be stored. Only a path or a hub id brings along other files."""
    # With calibrate, the precision is for the quantizer, which starts from float32.
    plain = options if options.calibrate is None else replace(options, precision="auto")
    members = _collect(source, plain)
    if options.given(IMAGE_OPTIONS):
        from gemmserve.engine.importers.image_options import with_image_card

        members = with_image_card(members, options)
    if options.calibrate is not None:
        from gemmserve.engine.importers.calibrated import calibrated

        members = calibrated(members, options)
    return members


def _collect(source: ModelSource, options: ImportOptions) -> dict[str, Array]:
    if isinstance(source, bytes | bytearray | memoryview):
        _refuse_options(options)
        return bundles.unpack(source)
    if not isinstance(source, str | os.PathLike):
        forms = "a hub id, a model's folder, or an ONNX or .tflite file's path or bytes"
        raise invalid("model", f"must be {forms}; save or export it first")
    if hub_id := hub_id_of(source):
        from gemmserve.engine.importers.hub import check_settings

        path = download(hub_id, check_settings)
        options = replace(options, source=hub_id.name, revision=path.name)
    elif not os.path.exists(path := Path(os.path.expanduser(source))):
        missing = shorten(str(path.absolute()), 300)
        message = f"there is no file or folder {missing}; a hub id is owner/name"
        raise GemmserveError(message, "unreadable", "model")
    try:
        return importer("text").collect(path, options) if path.is_dir() else _file(path, options)
    except OSError as error:
        complaint = f"{path} cannot be read: {shorten(str(error), 300)}"
        raise GemmserveError(complaint, "unreadable", "model") from None


def model_pieces(source: ModelSource, options: ImportOptions = _DEFAULTS) -> list[Bytes]:
    """The body of an upload."""
    return bundles.pack(model_members(source, options))


def is_model_file(path: Path) -> bool:
    """Rather than weights. A bundle that was downloaded is a safetensors file too."""
    if path.suffix.lower() in MODEL_SUFFIXES:
        return True
    with suppress(GemmserveError, OSError, ValueError):
        named = bundles.unpack(np.memmap(path, UINT8, "r").data).get(FORMAT)
        return named is not None and named.tobytes().decode() in IMPORTERS
    return False


def _file(path: Path, options: ImportOptions) -> dict[str, Array]:
    _refuse_options(options)
    with path.open("rb") as file:
        if bundles.is_bundle(start := file.read(64)):
            return bundles.unpack(np.memmap(path, UINT8, "r").data)
    bundles.check_file_size(path.stat().st_size)
    return importer("tflite" if is_tflite(start) else "onnx").collect(path, options)


def _refuse_options(options: ImportOptions) -> None:
    for field in options.given(("truncate", "precision")):
        raise invalid(field, "is for a model's folder or hub id; a file runs as it is")
