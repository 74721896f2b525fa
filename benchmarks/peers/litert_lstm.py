"""LiteRT's integer LSTM, built from the fields of a `qlstm` request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.peers.litert import table
from gemmserve.kernels.buffers import Array

_GATES = ("input", "forget", "cell", "output")
_STATES = ("output_state_in", "cell_state_in")
_OPERANDS = (
    "input",
    *(f"input_to_{gate}_weights" for gate in _GATES),
    *(f"recurrent_to_{gate}_weights" for gate in _GATES),
    *(f"cell_to_{gate}_weights" for gate in _GATES if gate != "cell"),
    *(f"{gate}_gate_bias" for gate in _GATES),
    "projection_weights",
    "projection_bias",
    *_STATES,
    *(f"{gate}_layer_norm_weights" for gate in _GATES),
)


class LiteRtLstm:
    """`run` carries on from the states that the run before it left."""

    def __init__(self, fields: Mapping[str, Any], threads: int = 1) -> None:
        self._names = [name for name in _OPERANDS if name in fields]
        model = _model(fields, self._names)
        self._interpreter = Interpreter(model_content=model, num_threads=threads)
        self._interpreter.allocate_tensors()
        for name in ("input", *_STATES):
            self._interpreter.set_tensor(self._names.index(name), fields[name].data)
        self.run = self._interpreter.invoke

    def results(self) -> dict[str, Array]:
        indices = {
            "output": len(self._names),
            "output_state_out": self._names.index("output_state_in"),
            "cell_state_out": self._names.index("cell_state_in"),
        }
        return {name: self._interpreter.get_tensor(index) for name, index in indices.items()}


def _model(fields: Mapping[str, Any], names: list[str]) -> bytes:
    buffers = [table("Buffer")]
    tensors: list[Any] = []

    def add(shape: tuple[int, ...], dtype: str, scale: float, zero_point: int = 0) -> int:
        quantization = table("QuantizationParameters", scale=[scale], zeroPoint=[zero_point])
        kind, name = getattr(schema.TensorType, dtype.upper()), f"t{len(tensors)}"
        tensors.append(
            table("Tensor", shape=shape, type=kind, name=name, quantization=quantization)
        )
        return len(tensors) - 1

    for name in names:
        operand = fields[name]
        add(operand.data.shape, operand.data.dtype.name, operand.scale or 1, operand.zero_point)
        tensors[-1].isVariable = name in _STATES
        if name not in ("input", *_STATES):
            tensors[-1].buffer = len(buffers)
            buffers.append(table("Buffer", data=np.frombuffer(operand.data.tobytes(), np.uint8)))

    state = fields["output_state_in"]
    steps = len(fields["input"].data)
    output = add((steps, *state.data.shape), "int8", state.scale, state.zero_point)
    scales = [fields.get(f"{gate}_intermediate_scale", 2**-12) for gate in _GATES]
    # With a projection, LiteRT applies this zero point with the opposite sign.
    hidden_zero = fields["hidden_state_zero_point"] * (-1 if "projection_weights" in names else 1)
    intermediates = [add((0,), "int16", scale) for scale in scales]
    intermediates.append(add((0,), "int8", fields["hidden_state_scale"], hidden_zero))

    options = table(
        "UnidirectionalSequenceLSTMOptions",
        fusedActivationFunction=schema.ActivationFunctionType.TANH,
        cellClip=fields.get("cell_clip", 0),
        projClip=fields.get("projection_clip", 0),
        timeMajor=True,
    )
    operator = table(
        "Operator",
        inputs=[names.index(name) if name in names else -1 for name in _OPERANDS],
        outputs=[output],
        intermediates=intermediates,
        builtinOptions=options,
        builtinOptionsType=schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions,
    )
    graph = table("SubGraph", tensors=tensors, inputs=[0], outputs=[output], operators=[operator])
    code = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
    codes = [table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=1)]
    model = table("Model", version=3, buffers=buffers, operatorCodes=codes, subgraphs=[graph])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
