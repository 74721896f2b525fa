"""From a stored ONNX model to a graph, whose weights are views of what is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec
from gemmserve.engine.graph.refusals import malformed, quoted, unsupported
from gemmserve.engine.importers.onnx.external import FILE, WEIGHTS
from gemmserve.engine.importers.onnx.nodes import add_node
from gemmserve.engine.importers.onnx.operators import OPERATORS
from gemmserve.engine.importers.onnx.protobuf import parse
from gemmserve.engine.importers.onnx.tensors import element_type, is_external, read_array, read_name
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors.dtypes import EDGE_TYPES
from gemmserve.engine.tensors.safetensors import raw_bytes
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import FLOAT32, Constant, DType

OPSETS = range(9, onnx.defs.onnx_opset_version() + 1)
MAX_NODES, MAX_NAMES = 10_000, 100_000

_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in EDGE_TYPES
} | {onnx.TensorProto.BFLOAT16: FLOAT32}  # which NumPy lacks


def read(members: Mapping[str, Constant]) -> Graph:
    file = members.get(ALONE) or members.get(FILE)
    model, raw_data = parse(raw_bytes(file.load()) if file else memoryview(b""))
    proto, opset, graph = model.graph, _opset(model), Graph()
    _check_counts(proto)
    for tensor, raw in zip(proto.initializer, raw_data, strict=True):
        name = read_name(tensor.name)
        graph.constant(_member(tensor, members) or read_array(tensor, raw), name)
    for value in proto.input:
        if value.name not in graph.constants:  # old files list their weights among the inputs
            graph.inputs[read_name(value.name)] = _input(value)
    if not graph.inputs:
        raise unsupported("the model has no inputs")
    graph.outputs = {read_name(value.name): _spec(value) for value in proto.output}
    for node in proto.node:
        if any(node.output):
            add_node(graph, node, opset, OPERATORS)
    return graph


def _opset(model: onnx.ModelProto) -> int:
    opset = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 0)
    if opset not in OPSETS:
        raise unsupported(
            f"the model has opset {opset}; export or convert it to one from {OPSETS[0]} to "
            f"{OPSETS[-1]}"
        )
    return int(opset)


def _check_counts(proto: onnx.GraphProto) -> None:
    names = len(proto.initializer) + len(proto.input) + len(proto.output)
    if len(proto.node) <= MAX_NODES:
        names += sum(
            len(node.input) + len(node.output) + len(node.attribute) for node in proto.node
        )
    if len(proto.node) > MAX_NODES or names > MAX_NAMES:
        limits = f"{MAX_NODES} nodes, with {MAX_NAMES} operands and attributes among them"
        raise GemmserveError(f"a model may have at most {limits}", "too_large", "model")
    if proto.sparse_initializer:
        raise unsupported("the model has sparse initializers; save it with dense ones")


def _member(tensor: onnx.TensorProto, members: Mapping[str, Constant]) -> Constant | None:
    """External data that came with the model. Where the file says it lies plays no part."""
    member = members.get(WEIGHTS + tensor.name) if is_external(tensor) else None
    if member and (member.dtype, member.shape) != (element_type(tensor.data_type), (*tensor.dims,)):
        raise malformed(f"the weights {quoted(tensor.name)} are not of the model's type and shape")
    return member


def _spec(value: onnx.ValueInfoProto) -> TensorSpec | None:
    """With no stated shape, it is taken for a list of any length."""
    tensor = value.type.tensor_type
    if tensor.elem_type not in _TYPES:
        return None
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else DYNAMIC
        for dim in tensor.shape.dim[: MAX_RANK + 1]
    ]
    stated = tensor.HasField("shape")
    return TensorSpec(_TYPES[tensor.elem_type], tuple(shape) if stated else (DYNAMIC,))


def _input(value: onnx.ValueInfoProto) -> TensorSpec:
    spec, subject = _spec(value), f"the model's input {quoted(value.name)}"
    if spec is None or not value.type.tensor_type.HasField("shape"):
        types = ", ".join(map(str, EDGE_TYPES))
        raise unsupported(f"{subject} needs a shape, and one of {types}")
    if len(spec.shape) > MAX_RANK or not 0 < abs(math.prod(spec.shape)) < 2**31:
        raise unsupported(
            f"{subject} must have up to {MAX_RANK} dimensions, and from 1 to 2^31 elements"
        )
    return spec
