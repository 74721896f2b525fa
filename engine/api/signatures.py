"""The Python signature and docstring of an operator's method, read from its fields."""

from __future__ import annotations

import inspect
from inspect import Parameter, Signature
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from gemmserve.engine.compile.operator import Accepts, Operator

ONE_RESULT, NAMED_RESULTS = "Tensor", "dict[str, Tensor]"
_CONTAINERS = {list: "Sequence", dict: "Mapping"}


def signature_of(operator: type[Operator]) -> Signature:
    """Its annotations are source text, as under `from __future__ import annotations`."""
    fields = operator.model_fields
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    for name in operator.positional:
        annotation = _accepted(fields[name].rebuild_annotation())
        parameter = Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        if fields[name].default_factory:
            parameter = _keyword(name, fields[name]).replace(kind=parameter.kind)
        parameters.append(parameter)
    parameters += [
        _keyword(n, field) for n, field in fields.items() if n not in operator.positional
    ]
    if isinstance(operator.returns_dict, str):
        return Signature(parameters, return_annotation=f"{ONE_RESULT} | {NAMED_RESULTS}")
    result = NAMED_RESULTS if operator.returns_dict else ONE_RESULT
    return Signature(parameters, return_annotation=result)


def docstring_of(operator: type[Operator]) -> str:
    fields = operator.model_fields.items()
    notes = [f"{name}: {field.description}" for name, field in fields if field.description]
    return "\n".join([inspect.cleandoc(operator.__doc__ or ""), "", *notes])


def _keyword(name: str, field: FieldInfo) -> Parameter:
    default = None if field.is_required() or field.default_factory else field.default
    annotation = _accepted(field.rebuild_annotation())
    if default is None and not annotation.endswith("| None"):
        annotation += " | None"
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _accepted(annotation: Any) -> str:
    """The type of what callers may pass for a field, which is often wider than what it holds."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        stated = (mark.annotation for mark in arguments if isinstance(mark, Accepts))
        return next(stated, None) or _accepted(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(map(_accepted, arguments))
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if origin in _CONTAINERS:
        return f"{_CONTAINERS[origin]}[{', '.join(map(_accepted, arguments))}]"
    return "None" if annotation is NoneType else str(annotation.__name__)
