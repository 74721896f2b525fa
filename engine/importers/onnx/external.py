"""Gathers the data that an ONNX file keeps in other files, on the side of the model's owner.

If all of it fits, the result is one ONNX file. Otherwise each weight is a member of its own.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.importers import bundles
from gemmserve.engine.importers.formats import FORMAT
from gemmserve.engine.importers.onnx.protobuf import parse
from gemmserve.engine.importers.onnx.tensors import element_type, is_external, read_array
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.kernels.buffers import UINT8, Array

FILE, WEIGHTS = "model.onnx", "weights/"  # the members' keys; a weight's name follows the second


def collect(path: Path, options: ImportOptions) -> dict[str, Array]:
    data = path.read_bytes()
    if not any(_external(parse(memoryview(data)).model)):
        return {ALONE: np.frombuffer(data, UINT8)}
    model, files = onnx.load_model_from_string(data), _Files(path.parent)
    weights, others = ([(one, files.data_of(one)) for one in part] for part in _external(model))
    size = len(data) + sum(len(raw) for _, raw in (*weights, *others))
    members = {}
    for tensor, raw in weights:
        if size > bundles.LARGEST_FILE and raw and element_type(tensor.data_type) in DTYPES:
            described = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type
            )
            members[WEIGHTS + tensor.name] = read_array(described, raw)
            del tensor.external_data[:]
        else:
            others.append((tensor, raw))
    if len(data) + sum(len(raw) for _, raw in others) > bundles.LARGEST_FILE:
        types = ", ".join(map(str, DTYPES))
        message = f"only initializers of {types} may take a model past 2 GiB"
        raise GemmserveError(message, "too_large", "model")
    for tensor, raw in others:
        tensor.raw_data, tensor.data_location = bytes(raw), onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    file = np.frombuffer(model.SerializeToString(), UINT8)
    return (
        {FORMAT: np.frombuffer(b"onnx", UINT8), FILE: file, **members} if members else {ALONE: file}
    )


def _external(model: onnx.ModelProto) -> tuple[list[onnx.TensorProto], list[onnx.TensorProto]]:
    """The initializers, and the tensors in attributes, whose data is elsewhere."""
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    return list(filter(is_external, model.graph.initializer)), list(filter(is_external, attributes))


class _Files:
    """Only those under the model's folder, so that a stranger's model cannot upload any other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._mapped: dict[Path, memoryview] = {}

    def data_of(self, tensor: onnx.TensorProto) -> memoryview:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            whole = self._map((self._folder / location).resolve())
            start = int(fields.get("offset", 0))
            end = start + int(fields["length"]) if "length" in fields else len(whole)
            if not 0 <= start <= end <= len(whole):
                raise ValueError("it is shorter than the model says")
        except (ValueError, TypeError, RuntimeError) as error:
            complaint = f"the model's data in {shorten(str(location))} cannot be read: {error}"
            raise GemmserveError(complaint, "unreadable", "model") from None
        return whole[start:end]

    def _map(self, path: Path) -> memoryview:
        if not path.is_relative_to(self._folder) or not path.is_file():
            raise ValueError(f"it must be a file within {self._folder}; copy it there")
        if path not in self._mapped:
            self._mapped[path] = np.memmap(path, UINT8, "r").data
        return self._mapped[path]
