"""From the bytes of an ONNX file to a graph. Only this module and files.py import onnx."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.census import check_fields
from gemmserve.engine.graph.graph import (
    DYNAMIC,
    Graph,
    Node,
    TensorSpec,
    held,
    malformed,
    quoted,
    unsupported,
)
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array, Constant, DType

OPSETS = range(9, onnx.defs.onnx_opset_version() + 1)
MAX_NODES, MAX_NAMES = 10_000, 100_000

_TYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}
_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT)
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS)


def parse(data: bytes) -> onnx.ModelProto:
    try:
        check_fields(data, onnx.ModelProto.DESCRIPTOR)
        model = onnx.load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        complaint = (
            "the model is not a whole ONNX file; it may be of another format, cut short, "
            "or damaged (curl -d does that; use -T)"
        )
        raise GemmserveError(complaint, "unreadable", "model")
    return model


def read(stored: Array) -> Graph:
    """Weights become views of `stored`, and nothing of the parsed file is kept."""
    data = stored.tobytes()
    model = parse(data)
    proto, opset = model.graph, _opset(model)
    _check_counts(proto)
    constants = _initializers(proto, data, stored)
    # Old files list their weights among the inputs too.
    inputs = {_name(one.name): _input(one) for one in proto.input if one.name not in constants}
    if not inputs:
        raise unsupported("the model has no inputs")
    outputs = {_name(one.name): _spec(one) for one in proto.output}
    nodes = [_node(node, opset) for node in proto.node if any(node.output)]
    graph = Graph(inputs, outputs, nodes, constants, len(data))
    graph.nodes = _in_order(graph)
    nodes = graph.needed_for(outputs)
    used = {name for node in nodes for name in node.inputs if name} | outputs.keys()
    graph.nodes = [_without_unused(node, used) for node in nodes]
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
    if (
        len(proto.node) > MAX_NODES
        or names
        + sum(len(node.input) + len(node.output) + len(node.attribute) for node in proto.node)
        > MAX_NAMES
    ):
        limits = f"{MAX_NODES} nodes, with {MAX_NAMES} operands and attributes among them"
        raise GemmserveError(f"a model may have at most {limits}", "too_large", "model")
    if proto.sparse_initializer:
        raise unsupported("the model has sparse initializers; save it with dense ones")


def _name(name: object, optional: bool = False) -> str:
    if not (isinstance(name, str) and len(name) <= 1024 and name.isprintable()):
        raise malformed("the model has a name that is not printable text of up to 1024 characters")
    if not name and not optional:
        raise malformed("the model has an input, an output or an initializer with no name")
    return name


def _spec(value: onnx.ValueInfoProto) -> TensorSpec | None:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _TYPES or not tensor.HasField("shape"):
        return None
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else DYNAMIC
        for dim in tensor.shape.dim[: MAX_RANK + 1]
    ]
    return TensorSpec(_TYPES[tensor.elem_type], tuple(shape))


def _input(value: onnx.ValueInfoProto) -> TensorSpec:
    spec, subject = _spec(value), f"the model's input {quoted(value.name)}"
    if spec is None:
        raise unsupported(f"{subject} needs a shape, and one of {', '.join(map(str, DTYPES))}")
    if len(spec.shape) > MAX_RANK or not 0 < abs(math.prod(spec.shape)) < 2**31:
        raise unsupported(
            f"{subject} must have up to {MAX_RANK} dimensions, and from 1 to 2^31 elements"
        )
    return spec


def _initializers(proto: onnx.GraphProto, data: bytes, stored: Array) -> dict[str, Constant]:
    constants, position = {}, 0
    for tensor in proto.initializer:
        if _name(tensor.name) in constants:
            raise malformed(f"the model defines {quoted(tensor.name)} twice")
        array = _array(tensor)
        if (raw := tensor.raw_data) and len(raw) == array.nbytes:
            # Protobuf tells no offsets, but initializers lie in the file in this order.
            start = data.index(raw, position)
            position = start + len(raw)
            array = stored[start:position].view(array.dtype).reshape(array.shape)
        constants[tensor.name] = held(array)
    return constants


def _array(tensor: onnx.TensorProto) -> Array:
    subject = f"the model's tensor {quoted(_name(tensor.name, optional=True))}"
    if tensor.data_location == TensorProto.EXTERNAL:
        raise unsupported(
            f"{subject} keeps its data in another file, and no such file is opened here; upload "
            "with gemmserve push, or give models.put a path, which fold external data in"
        )
    try:
        if len(tensor.dims) > MAX_RANK or min(tensor.dims, default=0) < 0:
            raise ValueError
        # No type packs more than four elements in a byte. Check before anything is allocated.
        if math.prod(tensor.dims) > 4 * tensor.ByteSize():
            raise ValueError
        array: Array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise malformed(f"{subject} has data that does not fit its type and shape") from None
    return array


def _node(node: onnx.NodeProto, opset: int) -> Node:
    kind, domain = _name(node.op_type, optional=True), _name(node.domain, optional=True)
    inputs = tuple(_name(name, optional=True) for name in node.input)
    outputs = tuple(_name(name, optional=True) for name in node.output)
    attributes = {_name(one.name, optional=True): _attribute(one) for one in node.attribute}
    op = kind if domain in ("", "ai.onnx") else f"{domain}.{kind}"
    label = f"{op[:60]} {quoted(_name(node.name, optional=True) or outputs[0])}"
    return Node(op, inputs, outputs, attributes, opset, label)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    """None for the kinds that no supported operator has, such as graphs."""
    if attribute.type == AttributeProto.TENSOR:
        return held(_array(attribute.t))
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.ref_attr_name or attribute.type not in _PLAIN + _LISTS:
        return None
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.FLOATS:
        return held(np.array(value, np.float32))
    return tuple(value) if attribute.type == AttributeProto.INTS else value


def _in_order(graph: Graph) -> list[Node]:
    writers: dict[str, Node | None] = dict.fromkeys([*graph.inputs, *graph.constants])
    for node in graph.nodes:
        for name in filter(None, node.outputs):
            if name in writers:
                raise malformed(f"the model defines {quoted(name)} twice")
            writers[name] = node

    def sources(names: Sequence[str], reader: str) -> list[Node]:
        for name in names:
            if name and name not in writers:
                raise malformed(f"{reader} needs {quoted(name)}, which nothing in it defines")
        return [node for name in names if (node := writers.get(name))]

    sources(list(graph.outputs), "the model")
    before = {node: sources(node.inputs, f"the model's {node.label}") for node in graph.nodes}
    place = {node: index for index, node in enumerate(graph.nodes)}
    # The file's own order is kept if it is valid, since it tends to free memory early.
    if all(place[source] < place[node] for node in before for source in before[node]):
        return graph.nodes
    try:
        return list(TopologicalSorter(before).static_order())
    except CycleError as error:
        raise malformed(f"the model has a cycle through {error.args[1][0].label}") from None


def _without_unused(node: Node, used: set[str]) -> Node:
    first, *others = node.outputs
    return replace(node, outputs=(first, *(name for name in others if name in used)))


def element_type(code: int) -> DType:
    """The NumPy type for one of ONNX's numbers."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise malformed(f"{code} is not an element type") from None
