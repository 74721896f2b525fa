"""`infer`: a stored model as one more operator, so that it is pooled and batched like the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.form import check_count
from gemmserve.engine.compile.operator import Lowered, Operand, Operator, conform
from gemmserve.engine.errors import GemmserveError, invalid, suggest
from gemmserve.engine.graph.graph import DYNAMIC, TensorSpec
from gemmserve.engine.graph.refusals import quoted
from gemmserve.engine.images.front import ModelWithImages
from gemmserve.engine.images.requests import Images
from gemmserve.engine.importers.formats import open_model
from gemmserve.engine.store.names import check_reference
from gemmserve.engine.tensors.dtypes import BOOL, EDGE_TYPES, convert
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.engine.text.stored import card_of
from gemmserve.kernels.buffers import Constant
from gemmserve.kernels.steps import Quantize

_Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Infer(Operator):
    """Runs a stored model."""

    name = "infer"
    positional = ("model", "inputs")
    returns_dict = True
    examples: ClassVar[dict[str, dict[str, Any]]] = {"one input": {"inputs": {"x": [[1, 2, 3]]}}}

    model: SkipJsonSchema[str] = ""  # over HTTP, it comes from the path
    inputs: dict[str, Operand] = Field(
        default_factory=dict, description="Each of the model's inputs, by name."
    )
    images: Images  # in place of one input. image_models.py makes them pixels before this is parsed
    outputs: _Names | None = Field(
        None, description="Any of the model's tensors, by name. By default, its outputs."
    )
    allow_nan: bool = Field(
        False, description="Quantize NaN to the lowest level, instead of refusing it."
    )

    @classmethod
    def complete(cls, fields: dict[str, Any], builder: Builder) -> dict[str, Any]:
        if "images" in fields:
            raise invalid("images", "cannot be configured; give the model's input or its pixels")
        if "inputs" not in fields:
            cure = 'send {"inputs": {NAME: tensor}}, or in a form inputs.NAME'
            raise invalid("inputs", f"is missing; {cure}", "missing_field")
        return fields

    def lower(self, builder: Builder) -> Lowered:
        record, _ = builder.resolve("models", check_reference(self.model, "model"), "model")
        if card := card_of(record):
            raise invalid("model", f"takes texts, not tensors; use {card.task}")
        model = open_model(record, builder.limits)
        names = list(model.graph.outputs) if self.outputs is None else self.outputs
        check_count("outputs", len(names))
        if isinstance(model, ModelWithImages) and model.pixels in self.inputs:
            model = model.of_pixels
        for name in names:
            if name not in model.tensor_names:
                cure = suggest(name, model.graph.outputs)
                raise invalid("outputs", f"names {quoted(name)}, which the model lacks; {cure}")
        inputs = self._conformed(builder, model.graph.inputs)
        lowering = model.lower(builder, inputs, names, self.allow_nan)
        results = {name: lowering.result(name) for name in names}
        if self.allow_nan:
            builder.steps = [
                replace(step, label="") if isinstance(step, Quantize) else step
                for step in builder.steps
            ]
        rows = ("inputs",) if lowering.keeps_rows(names) else ()
        masks = (
            f"inputs.{name}" for name, spec in model.graph.inputs.items() if spec.dtype == BOOL
        )
        return Lowered(results, rows, lowering.writers, frozenset(masks))

    def _conformed(self, builder: Builder, specs: dict[str, TensorSpec]) -> dict[str, Value]:
        for name in self.inputs:
            if name not in specs:
                complaint = f"is not an input of the model; {suggest(name, specs)}"
                raise invalid(f"inputs.{name}", complaint, "unknown_field")
        if states := [name for name in self.inputs if specs[name].optional]:
            # Half of a stream's state would run all the same, from the wrong start.
            for name in (name for name in specs if specs[name].optional and name not in states):
                complaint = f"is missing, but {states[0]} is here; send all states or none"
                raise invalid(f"inputs.{name}", complaint, "missing_field")
        else:
            specs = {name: spec for name, spec in specs.items() if not spec.optional}
        values = {}
        for name, spec in specs.items():
            field = f"inputs.{name}"
            if name not in self.inputs:
                raise invalid(field, "is missing", "missing_field")
            held = EDGE_TYPES[spec.dtype]
            values[name] = value = builder.as_type(self.inputs[name], held, field)
            if value.dtype != held:
                complaint = f"is {value.dtype}, but the model takes {spec.dtype}; convert it"
                raise invalid(f"{field}.dtype", complaint)
            if spec.dtype == BOOL and isinstance(value.buffer, Constant):
                convert(value.buffer.load(), BOOL, field)  # a request's data is checked as it comes
            if not _fits(value.shape, spec):
                raise _misshapen(field, value, spec)
            if spec.scale:
                levels = TensorInfo(value.shape, spec.dtype, spec.scale, spec.zero_point)
                values[name] = conform(value, levels, field)
        return values


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    return len(shape) == len(spec.shape) and all(
        wanted in (length, DYNAMIC) for length, wanted in zip(shape, spec.shape, strict=True)
    )


def _misshapen(field: str, value: Value, spec: TensorSpec) -> GemmserveError:
    shape, cure = value.shape, ""
    if _fits((1, *shape), spec):
        cure = "; add a batch axis"
    elif len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), spec):
        cure = "; move the channels to axis 1"
    elif shape and _fits((*spec.shape[:1], *shape[1:]), spec):
        cure = "; for other batch sizes, export it with a dynamic first axis"
    return invalid(field, f"has shape {list(shape)}, but the model takes {list(spec.shape)}{cure}")
