"""The main subgraph of a .tflite file as plain records, whose weights are views of the file.

The schema's reader follows any offset that it is given, and Python keeps it within the file. Many
tables may point at the same bytes, so all that is read counts against a budget.
"""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization
from gemmserve.engine.graph.refusals import quoted, unsupported
from gemmserve.engine.settings import MIB
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.buffers import Array, DType, Shape

MAX_NODES, MAX_OPERANDS = 10_000, 100_000
_SPARE_BYTES, _GROWTH = 16 * MIB, 8
_VERSION = 3
_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")
_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4  # each of its fields has the schema's default


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPE_NAMES = _names(tflite.TensorType)


@dataclass(eq=False)
class Tensor:
    index: int
    name: str  # as the file has it, until model.py makes it unique
    kind: str  # its type's name, or what else keeps it from being used
    shape: Shape
    signature: Shape  # the same, with -1 for any length
    scales: Array
    zero_points: Array
    axis: int  # of its scales, if it has several
    data: Array | None
    is_state: bool

    @property
    def dtype(self) -> DType:
        if self.kind not in _TYPES:
            raise unsupported(f"its tensor {quoted(self.name)} is {self.kind}")
        return np.dtype(self.kind)

    @property
    def is_quantized(self) -> bool:
        return self.kind in ("int8", "uint8", "int16") and bool(self.scales.any())

    @property
    def quantization(self) -> Quantization:
        if not self.is_quantized or self.scales.size > 1:
            raise unsupported(f"the tensor {quoted(self.name)} must be integers with one scale")
        return Quantization(self.dtype, self.scales.item(), int(self.zero_points[0]))


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: tuple[Tensor | None, ...]  # None is an optional input that was left out
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: Mapping[str, Any] | None  # None if it has some that are newer than the reader


@dataclass(frozen=True)
class Subgraph:
    tensors: list[Tensor]  # those that are used
    operators: list[Operator]
    # Each with its name in the file's signature, or else "".
    inputs: list[tuple[Tensor, str]]
    outputs: list[tuple[Tensor, str]]


def parse(data: memoryview, options: Mapping[str, str]) -> Subgraph:
    """`options` names the table that each known operator has its options in."""
    try:
        return _Reader(data, options).subgraph()
    except GemmserveError:
        raise
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        complaint = "the .tflite file is damaged or cut short; copy or convert it again"
        raise GemmserveError(complaint, "unreadable", "model") from None


class _Reader:
    def __init__(self, data: memoryview, options: Mapping[str, str]) -> None:
        self._data, self._tables = data, options
        self._bytes, self._operands = _SPARE_BYTES + _GROWTH * len(data), MAX_OPERANDS
        self._model = model = tflite.Model.GetRootAs(data)
        if model.Version() != _VERSION:
            raise unsupported(f"the .tflite file has version {model.Version()}, not {_VERSION}")
        self._graph = model.Subgraphs(_within(0, model.SubgraphsLength()))
        self._tensors: dict[int, Tensor] = {}

    def subgraph(self) -> Subgraph:
        graph, model = self._graph, self._model
        self._count(0 if graph.OperatorsLength() <= MAX_NODES else MAX_OPERANDS + 1)
        operators = [self._operator(graph.Operators(i)) for i in range(graph.OperatorsLength())]
        ends = [self._listed(one) for one in (graph.InputsAsNumpy(), graph.OutputsAsNumpy())]
        named: list[dict[int, str]] = [{}, {}]
        signatures = map(model.SignatureDefs, range(self._count(model.SignatureDefsLength())))
        if first := next((one for one in signatures if one.SubgraphIndex() == 0), None):
            sides = (first.Inputs, first.InputsLength()), (first.Outputs, first.OutputsLength())
            for names, (entry, length) in zip(named, sides, strict=True):
                for one in map(entry, range(self._count(length))):
                    names[one.TensorIndex()] = self._text(one.Name())
        inputs, outputs = (
            [(self._tensor(index), names.get(index, "")) for index in dict.fromkeys(indices)]
            for indices, names in zip(ends, named, strict=True)
        )
        return Subgraph(
            [self._tensors[i] for i in sorted(self._tensors)], operators, inputs, outputs
        )

    def _count(self, operands: int) -> int:
        self._operands -= operands
        if self._operands < 0:
            limits = f"{MAX_NODES} nodes, with {MAX_OPERANDS} operands among them"
            raise GemmserveError(f"a model may have at most {limits}", "too_large", "model")
        return operands

    def _spend(self, nbytes: int) -> None:
        self._bytes -= nbytes
        if self._bytes < 0:
            complaint = f"the model's tensors add up to over {_GROWTH} times the size of its file"
            raise GemmserveError(complaint, "too_large", "model")

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _array(self, vector: Array | int) -> Array:
        """The reader gives 0 for a vector that was left out."""
        array = vector if isinstance(vector, np.ndarray) else np.zeros(0, np.int32)
        self._spend(array.nbytes)
        return array

    def _listed(self, vector: Array | int) -> list[int]:
        array = self._array(vector)
        self._count(array.size)
        return list(array.tolist())

    def _operator(self, operator: Any) -> Operator:
        model = self._model
        code = model.OperatorCodes(_within(operator.OpcodeIndex(), model.OperatorCodesLength()))
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = _OPERATORS.get(number, f"operator {number}")
        if kind == "CUSTOM":
            kind = f"custom {quoted(self._text(code.CustomCode()))}"
        inputs = self._listed(operator.InputsAsNumpy())
        return Operator(
            kind,
            tuple(None if index == -1 else self._tensor(index) for index in inputs),
            tuple(map(self._tensor, self._listed(operator.OutputsAsNumpy()))),
            tuple(map(self._tensor, self._listed(operator.IntermediatesAsNumpy()))),
            self._options(operator, name) if (name := self._tables.get(kind)) else {},
        )

    def _options(self, operator: Any, name: str) -> dict[str, Any] | None:
        options, fields = getattr(tflite, name)(), _fields(name)
        table = operator.BuiltinOptions()
        if table is None or _OPTIONS.get(operator.BuiltinOptionsType()) != name:
            options.Init(*_EMPTY_TABLE)
        elif any(table.Offset(4 + 2 * slot) for slot in range(_slots(name), _slots(name) + 8)):
            return None
        else:
            options.Init(table.Bytes, table.Pos)
        return {
            field: self._listed(vector()) if vector else getattr(options, field)()
            for field in fields
            for vector in [getattr(options, f"{field}AsNumpy", None)]
        }

    def _tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            self._tensors[index] = self._read_tensor(index)
        return self._tensors[index]

    def _read_tensor(self, index: int) -> Tensor:
        tensor = self._graph.Tensors(_within(index, self._graph.TensorsLength()))
        kind = _TYPE_NAMES.get(tensor.Type(), f"of type {tensor.Type()}").lower()
        shape, signature = (
            tuple(self._array(vector)[: MAX_RANK + 1].tolist())
            for vector in (tensor.ShapeAsNumpy(), tensor.ShapeSignatureAsNumpy())
        )
        if len(signature) == len(shape):
            signature = tuple(
                n if n == DYNAMIC else m for n, m in zip(signature, shape, strict=True)
            )
        else:
            signature = shape
        scales, zero_points, axis = np.zeros(0, np.float32), np.zeros(0, np.int64), 0
        if levels := tensor.Quantization():
            scales, zero_points = map(
                self._array, (levels.ScaleAsNumpy(), levels.ZeroPointAsNumpy())
            )
            axis = levels.QuantizedDimension()
            kind = "quantized by blocks, or in a custom way" if levels.DetailsType() else kind
        if scales.size and zero_points.size not in (1, scales.size):
            kind = "without a zero point for each scale"
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            kind = f"not of up to {MAX_RANK} known dimensions"
        kind = "sparse" if tensor.Sparsity() else kind
        raw, data = self._buffer(tensor.Buffer()), None
        if raw.size and kind in _TYPES and not tensor.IsVariable():
            values = np.frombuffer(raw, kind, math.prod(shape)).reshape(shape)
            data = values.view(np.uint8) != 0 if kind == "bool" else values
        name, is_state = self._text(tensor.Name()), tensor.IsVariable()
        return Tensor(
            index, name, kind, shape, signature, scales, zero_points, axis, data, is_state
        )

    def _buffer(self, index: int) -> Array:
        """Converters may put the weights after the flatbuffer, and give their place in the file."""
        if not index:
            return self._array(0)
        buffer = self._model.Buffers(_within(index, self._model.BuffersLength()))
        if buffer.Offset() > 1:
            return self._array(np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset()))
        return self._array(buffer.DataAsNumpy())


def _within(index: int, length: int) -> int:
    """The reader itself takes any index."""
    if not 0 <= index < length:
        raise IndexError
    return index


@cache
def _fields(table: str) -> list[str]:
    """The schema's writer has a function to add each."""
    module, prefix = sys.modules[f"tflite.{table}"], f"{table}Add"
    return [name.removeprefix(prefix) for name in vars(module) if name.startswith(prefix)]


def _slots(table: str) -> int:
    """Its fields, with those that the schema has withdrawn."""
    return len(_fields(table)) + 2 * (table == "ResizeBilinearOptions")
