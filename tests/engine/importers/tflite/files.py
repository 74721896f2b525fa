"""Writes small .tflite files, and runs them on LiteRT's reference kernels."""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import tflite

from gemmserve.engine.importers.tflite.operators import OPERATORS

SHARED = Path(__file__).resolve().parents[5] / "shared" / "tflite"


def shared_model(name):
    if not SHARED.exists():
        pytest.skip("the public .tflite models are absent")
    return SHARED / f"{name}.tflite"


def reference(data, shapes=None):
    """An interpreter that keeps every tensor. `shapes` resizes inputs, by their indices."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(
        model_content=data,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    for index, shape in (shapes or {}).items():
        interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()
    return interpreter


class File:
    """Tensors are their indices, and tensor i is named `t{i}` by default."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.tensors, self.operators, self.feed, self.outputs = [], [], {}, []
        self.signature = {}  # names, by index

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def values(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.rng.normal(0, 2, shape).astype(dtype)
        low, end = {"uint8": (0, 256), "bool": (0, 2)}.get(dtype, (-128, 128))
        return self.rng.integers(low, end, shape).astype(dtype)

    def levels(self, dtype, scale=0.05):
        """Near that scale. A power of two makes ties common."""
        if dtype not in ("int8", "uint8"):
            return {}
        scale *= self.rng.uniform(0.6, 1.6)
        scale = self.pick(scale, scale, 2.0 ** np.round(np.log2(scale)))
        zero = self.pick(-128, 0, *self.rng.integers(-40, 40, 3)) + 128 * (dtype == "uint8")
        return {"scale": scale, "zero": zero}

    def like(self, tensor):
        """Its type and quantization."""
        fields = self.tensors[tensor]
        return {key: fields[key] for key in ("dtype", "scale", "zero") if key in fields}

    def tensor(self, dtype, shape=(), **fields):
        name = f"t{len(self.tensors)}"
        self.tensors.append({"dtype": dtype, "shape": shape, "name": name} | fields)
        return len(self.tensors) - 1

    def constant(self, data, dtype=None, **fields):
        data = np.asarray(data, dtype or getattr(data, "dtype", "int32"))
        return self.tensor(data.dtype.name, data.shape, data=data, **fields)

    def input(self, shape, dtype, data=None, **fields):
        index = self.tensor(dtype, shape, **(self.levels(dtype) | fields))
        data = self.values(shape, dtype) if data is None else data
        self.feed[index] = np.ascontiguousarray(np.broadcast_to(data, shape), dtype).reshape(shape)
        return index

    def add(self, kind, inputs, *results, intermediates=(), **options):
        """Each result is the fields of a tensor, which is an output of the model too."""
        outputs = [self.tensor(**fields) for fields in results or [self.like(inputs[0])]]
        self.operators.append((kind, inputs, outputs, intermediates, options))
        self.outputs += outputs
        return outputs[0]

    def inputs(self):
        return {self.tensors[index]["name"]: data for index, data in self.feed.items()}

    def save(self, appended=False):
        """With `appended`, the weights come after the flatbuffer."""
        if not appended:
            return self._flatbuffer(None)
        head = self._flatbuffer(2)
        start = len(head) + -len(head) % 16
        blobs = [_padded(fields["data"]) for fields in self.tensors if "data" in fields]
        return self._flatbuffer(start).ljust(start, b"\0") + b"".join(blobs)

    def _flatbuffer(self, offset):
        writer, tensors = _Writer(), []
        buffers, table = [writer.table("Buffer")], writer.table
        for fields in self.tensors:
            if (data := fields.get("data")) is not None and offset:
                buffers.append(table("Buffer", Offset=offset, Size=data.nbytes))
                offset += len(_padded(data))
            elif data is not None:
                buffers.append(table("Buffer", Data=np.frombuffer(data.tobytes(), np.uint8)))
            tensors.append(writer.tensor(fields, 0 if data is None else len(buffers) - 1))
        kinds = list(dict.fromkeys(kind for kind, *_ in self.operators))
        subgraph = table(
            "SubGraph",
            Tensors=tensors,
            Inputs=_integers(list(self.feed)),
            Outputs=_integers(self.outputs),
            Operators=[writer.operator(kinds.index(one[0]), *one) for one in self.operators],
        )
        inputs, outputs = (
            [
                table("TensorMap", Name=name, TensorIndex=index)
                for index, name in self.signature.items()
                if index in side
            ]
            for side in (self.feed, self.outputs)
        )
        signature = table("SignatureDef", Inputs=inputs, Outputs=outputs, SignatureKey="main")
        model = table(
            "Model",
            Version=3,
            OperatorCodes=list(map(writer.code, kinds)),
            Subgraphs=[subgraph],
            Buffers=buffers,
            SignatureDefs=[signature] * bool(self.signature),
        )
        writer.builder.Finish(model, b"TFL3")
        return bytes(writer.builder.Output())


def _padded(data):
    return data.tobytes() + bytes(-data.nbytes % 16)


def _integers(numbers):
    return np.array(numbers, np.int32)


class _Writer:
    def __init__(self):
        self.builder = flatbuffers.Builder()

    def table(self, name, /, **fields):
        module, builder = sys.modules[f"tflite.{name}"], self.builder
        values = {field: self._value(value) for field, value in fields.items()}
        getattr(module, f"{name}Start")(builder)
        for field, value in values.items():
            getattr(module, f"{name}Add{field}")(builder, value)
        return getattr(module, f"{name}End")(builder)

    def _value(self, value):
        builder = self.builder
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            builder.Prep(16, value.nbytes)
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            builder.StartVector(4, len(value), 4)
            for table in reversed(value):
                builder.PrependUOffsetTRelative(table)
            return builder.EndVector()
        return value

    def tensor(self, fields, buffer):
        more = {"ShapeSignature": _integers(fields["signature"])} if "signature" in fields else {}
        if "scale" in fields:
            scales = np.array(fields["scale"], np.float32).reshape(-1)
            more["Quantization"] = self.table(
                "QuantizationParameters",
                Scale=scales,
                ZeroPoint=np.full(scales.shape, fields.get("zero", 0), np.int64),
                QuantizedDimension=fields.get("axis", 0),
            )
        return self.table(
            "Tensor",
            Name=fields["name"],
            Type=getattr(tflite.TensorType, fields["dtype"].upper()),
            Shape=_integers(fields["shape"]),
            Buffer=fields.get("buffer", buffer),
            IsVariable=fields.get("variable", False),
            **more,
        )

    def code(self, kind):
        number = getattr(tflite.BuiltinOperator, kind, tflite.BuiltinOperator.CUSTOM)
        return self.table(
            "OperatorCode",
            BuiltinCode=number,
            DeprecatedBuiltinCode=min(number, 127),
            CustomCode=kind,
            Version=1 + (kind == "BROADCAST_TO"),
        )

    def operator(self, code, kind, inputs, outputs, intermediates, options):
        more = {}
        if options:
            declared = OPERATORS[kind].options
            name = options.get("table", declared)
            fields = {field: value for field, value in options.items() if field != "table"}
            more["BuiltinOptions"] = self.table(name, **fields)
            more["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, declared or name)
        return self.table(
            "Operator",
            OpcodeIndex=code,
            Inputs=_integers(inputs),
            Outputs=_integers(outputs),
            Intermediates=_integers(intermediates),
            **more,
        )
