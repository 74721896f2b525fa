"""Reads a model on its owner's side, where the files that it names may be opened."""

from __future__ import annotations

import os
from pathlib import Path

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.tensors.safetensors import Bytes

ModelSource = str | os.PathLike[str] | Bytes


def model_bytes(source: ModelSource) -> Bytes:
    """One self-contained ONNX file. That of a path has its external data folded in."""
    if isinstance(source, bytes | bytearray | memoryview):
        return source
    if not isinstance(source, str | os.PathLike):
        raise invalid("model", "must be the path of an ONNX file, or its bytes; export it first")
    import onnx
    from google.protobuf.message import EncodeError

    from gemmserve.engine.graph.read import parse

    path = Path(source).expanduser()
    if not path.exists():
        raise GemmserveError(f"there is no file {path.absolute()}", "unreadable", "model")
    try:
        data = path.read_bytes()
        model = parse(data)
        tensors = [
            *model.graph.initializer,
            *(attribute.t for node in model.graph.node for attribute in node.attribute),
        ]
        if not any(map(onnx.external_data_helper.uses_external_data, tensors)):
            return data
        onnx.load_external_data_for_model(model, str(path.parent))
        return bytes(model.SerializeToString())
    except (OSError, ValueError, EncodeError, onnx.checker.ValidationError) as error:
        complaint = f"{path} cannot be read as one model of under 2 GiB: {shorten(str(error), 300)}"
        raise GemmserveError(complaint, "unreadable", "model") from None


def model_pieces(source: ModelSource) -> list[Bytes]:
    return [model_bytes(source)]
