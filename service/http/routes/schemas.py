"""The OpenAPI description of bodies, which the routes decode themselves for speed."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.store.names import NAME_PATTERN
from gemmserve.service.wire import media

Schema = dict[str, Any]

VERSION = version("gemmserve")
FILE: Schema = {"schema": {"type": "string", "format": "binary"}}
NAME_SCHEMA: Schema = {"pattern": f"^{NAME_PATTERN}$"}
_REFERENCES = "#/components/schemas/{model}"
_DESCRIPTION = """Quantized operators and models, with the same bytes on every device.

Wherever a tensor is expected, send nested lists of floats, the name of stored weights, or an
object with `dtype`, `data`, `scale` and `zero_point`."""


class Error(BaseModel):
    error: str = Field(description="A sentence that names the cause and the cure.")
    code: str = Field(description="A stable word for the kind of failure.")
    field: str | None = Field(description="The field at fault, such as `b.zero_point`.")


class TensorObject(BaseModel, extra="forbid"):
    """`real = scale × (q − zero_point)`"""

    dtype: str = Field("float32", description="float32, uint8, int8, int16 or int32.")
    shape: list[int] | None = Field(None, description="Needed if `data` is flat or absent.")
    data: list[Any] | float | str | None = Field(
        None, description='Nested or flat. Non-finite floats are "NaN", "Infinity" and "-Infinity".'
    )
    scale: float | list[float] | None = None
    zero_point: int | list[int] = 0
    axis: int | None = Field(None, description="What a list of scales or zero points lies along.")


class Validated(BaseModel):
    """The results without their data, and the multipliers of any fixed-point rescaling."""

    output: TensorObject
    indices: TensorObject | None = None
    multiplier: int | list[int] | None = None
    shift: int | list[int] | None = Field(None, description="To the right.")


class StoredName(BaseModel):
    name: str


Results = dict[str, TensorObject]
ERRORS: dict[int | str, Schema] = {
    "4XX": {"model": Error, "description": "The request is at fault."},
    "5XX": {"model": Error, "description": "The server is overloaded, draining or full."},
}
BINARY_ANSWERS: dict[int | str, Schema] = {
    200: {"content": {media.NPY: FILE, media.NPZ: FILE, media.SAFETENSORS: FILE}}
}


def reference(model: type[BaseModel]) -> Schema:
    return {"$ref": _REFERENCES.format(model=model.__name__)}


def request_body(operator: type[Operator]) -> Schema:
    examples = {title: {"value": fields} for title, fields in operator.examples.items()}
    form = {
        "type": "object",
        "description": "File parts are .npy, text parts are fields, and dots nest: `a.scale`.",
    }
    content = {
        media.JSON: {"schema": reference(operator), "examples": examples},
        media.MULTIPART: {"schema": form},
        media.SAFETENSORS: FILE,
    }
    return {"requestBody": {"required": True, "content": content}}


def query(**descriptions: str) -> Schema:
    """Optional parameters of a URL, which their route reads itself."""
    parameters = [
        {"name": name, "in": "query", "description": text, "schema": {"type": "string"}}
        for name, text in descriptions.items()
    ]
    return {"parameters": parameters}


def document(router: APIRouter, needs_key: bool) -> Schema:
    """What FastAPI makes of the routes, and the operators' own schemas."""
    whole = get_openapi(
        title="gemmserve", version=VERSION, description=_DESCRIPTION, routes=router.routes
    )
    components = whole["components"]
    models: list[type[BaseModel]] = [*OPERATORS.values(), Infer, TensorObject]
    for model in models:
        schema = model.model_json_schema(ref_template=_REFERENCES)
        components["schemas"].update(schema.pop("$defs", {}))
        components["schemas"][model.__name__] = _link_tensors(schema)
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        whole["security"] = [{"key": []}]
    return whole


def _link_tensors(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_link_tensors(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    linked = {key: _link_tensors(item) for key, item in schema.items() if key != "x-tensor"}
    if "x-tensor" in schema:
        linked["anyOf"] = [
            {"type": "array", "items": {}, "description": "Nested lists of float32."},
            {"type": "string", "description": "Stored weights: `name` or `name@sha256:…`."},
            {"type": "number"},
            reference(TensorObject),
        ]
    return linked
