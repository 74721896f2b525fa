"""The fields of `qlstm`, and how a stored group supplies those that a request leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import permutations
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import ConfigDict, Field

from gemmserve.engine.compile.builder import Builder, Value, check_size
from gemmserve.engine.compile.operator import Operand, Operator, conform, tensor_fields
from gemmserve.engine.errors import invalid, shorten, suggest
from gemmserve.engine.store.record import Member, select
from gemmserve.engine.tensors.operands import lower_keys, read_operand
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import FLOAT32, INT8, INT16, Constant, DType

STATE_TYPES = {"output_state_in": INT8, "cell_state_in": INT16}

_OptionalOperand = Operand | None
_Scale = Annotated[float | None, Field(ge=1.2e-38, le=3.4e38)]
_ZeroPoint = Annotated[int | None, Field(ge=-128, le=127)]
_Clip = Annotated[float, Field(ge=0, le=3.4e38, description="In real units; 0 turns it off.")]


class QlstmFields(Operator):
    # A group may hold all the other tensors.
    model_config = ConfigDict(json_schema_extra={"required": ["input"]})
    zero_by_default: ClassVar[frozenset[str]] = frozenset(STATE_TYPES)

    input: Operand = Field(description="[batch, features] or [steps, batch, features]")
    weights: str | None = Field(
        None, description="A stored group. Its members stand in for the fields of their names."
    )
    output_state_in: Operand = Field(description="int8 [batch, outputs]; without data, real 0.")
    cell_state_in: Operand = Field(
        description="int16 [batch, cells] with a scale of 2^-15 to 2^-9; without data, 0."
    )

    input_to_input_weights: _OptionalOperand = Field(None, description="Left out for CIFG.")
    input_to_forget_weights: Operand = Field(description="int8 [cells, features]")
    input_to_cell_weights: Operand
    input_to_output_weights: Operand
    recurrent_to_input_weights: _OptionalOperand = None
    recurrent_to_forget_weights: Operand = Field(description="int8 [cells, outputs]")
    recurrent_to_cell_weights: Operand
    recurrent_to_output_weights: Operand
    input_gate_bias: _OptionalOperand = None
    forget_gate_bias: Operand = Field(description="int32 [cells]")
    cell_gate_bias: Operand
    output_gate_bias: Operand

    cell_to_input_weights: _OptionalOperand = None
    cell_to_forget_weights: _OptionalOperand = Field(None, description="Peephole: int16 [cells]")
    cell_to_output_weights: _OptionalOperand = None

    input_layer_norm_weights: _OptionalOperand = None
    forget_layer_norm_weights: _OptionalOperand = Field(None, description="int16 [cells]")
    cell_layer_norm_weights: _OptionalOperand = None
    output_layer_norm_weights: _OptionalOperand = None
    input_intermediate_scale: _Scale = None
    forget_intermediate_scale: _Scale = Field(None, description="Of the sum before layer norm.")
    cell_intermediate_scale: _Scale = None
    output_intermediate_scale: _Scale = None

    projection_weights: _OptionalOperand = Field(None, description="int8 [outputs, cells]")
    projection_bias: _OptionalOperand = Field(None, description="int32 [outputs]")
    hidden_state_scale: _Scale = Field(
        None, description="Before the projection. Without one, by default the output state's."
    )
    hidden_state_zero_point: _ZeroPoint = None

    input_scale: _Scale = Field(
        None, description="What the model expects. Any other `input` is converted to it."
    )
    input_zero_point: _ZeroPoint = None
    cell_clip: _Clip = 0.0
    projection_clip: _Clip = 0.0

    @classmethod
    def complete(cls, fields: dict[str, Any], builder: Builder) -> dict[str, Any]:
        stored = cls._read_group(fields["weights"], builder) if "weights" in fields else {}
        merged = stored | fields
        if not any(name.endswith("_weights") for name in merged):
            cure = "name a stored group, or send each of an LSTM's tensors"
            raise invalid("weights", f"is missing; {cure}", "missing_field")
        _check_states_come_together(fields)
        for name, dtype in STATE_TYPES.items():
            if name not in merged:
                cure = 'to start from zero, send its quantization alone, as {"scale": …}'
                raise invalid(name, f"is missing; {cure}", "missing_field")
            if isinstance(merged[name], Mapping):
                merged[name] = _zero_state(merged[name], dtype, name)
            if name in stored:
                state = conform(sent := merged[name], stored[name].info, name)
                if sent.is_zero and state is not sent:  # its zero point may be known only now
                    zeros = builder.filled(state.dtype, state.shape, int(state.info.zero_point))
                    state = Value(zeros, state.info)
                merged[name] = state
        return merged

    @classmethod
    def _read_group(cls, reference: object, builder: Builder) -> dict[str, Any]:
        not_a_group = invalid("weights", "must name a stored group of an LSTM's tensors")
        if not isinstance(reference, str):
            raise not_a_group
        members = select(*builder.resolve("weights", reference, "weights"), "weights")
        if isinstance(members, Member):
            raise not_a_group
        known = [name for name in cls.model_fields if name not in ("input", "weights", "device")]
        fields: dict[str, Any] = {}
        for name, member in lower_keys(members).items():
            if name not in known:
                floats = any("weight_ih" in key for key in members)
                cure = "convert it with gemmserve.convert_lstm" if floats else suggest(name, known)
                raise invalid("weights", f"holds {shorten(name)}, which is no qlstm field; {cure}")
            check_size(member.info.shape, name)
            is_tensor = name in tensor_fields(cls)
            fields[name] = Value.stored(member) if is_tensor else _number(member, name)
        return fields


def _check_states_come_together(fields: dict[str, Any]) -> None:
    """Half of a stream's state would run all the same, from the wrong start."""
    for sent, other in permutations(STATE_TYPES):
        if isinstance(fields.get(sent), Value) and other not in fields:
            cure = 'send both, or to start it from zero its quantization alone, as {"scale": …}'
            raise invalid(other, f"is missing, but {sent} is here; {cure}", "missing_field")


def _zero_state(quantization: Mapping[str, Any], dtype: DType, field: str) -> Value:
    """One real zero, which stands for a state of any shape."""
    info = read_operand({"dtype": dtype, **lower_keys(quantization), "shape": []}, field)
    assert isinstance(info, TensorInfo)
    return Value(Constant.of(np.array(info.zero_point, info.dtype)), info, is_zero=True)


def _number(member: Member, field: str) -> float | int:
    if member.info.size != 1:
        raise invalid(field, f"has shape {list(member.info.shape)} in the group; store one number")
    tensor = member.tensor()
    number: float | int = (tensor.dequantize() if tensor.is_quantized else tensor.data).item()
    # Stored bare numbers are float32, zero points among them.
    is_whole = member.info.dtype == FLOAT32 and float(number).is_integer()
    return int(number) if is_whole and field.endswith("zero_point") else number
