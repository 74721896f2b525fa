"""`gemmserve serve`. Its flags are the fields of the server's settings."""

from __future__ import annotations

import inspect
from typing import Annotated, Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.functions.operator import explain
from gemmserve.service.settings import ServerSettings


def serve(**flags: str | None) -> None:
    """Serve over HTTP. Each flag can also be set by a variable, such as GEMMSERVE_PORT."""
    from gemmserve.service import server

    server.serve(read_settings(**flags))


def read_settings(**flags: str | None) -> ServerSettings:
    """From the flags that were given, and the environment."""
    try:
        given: dict[str, Any] = {name: text for name, text in flags.items() if text is not None}
        return ServerSettings(**given)
    except ValidationError as error:
        reason = explain(error)
        name = str(reason.field)
        raise GemmserveError(
            f"--{name.replace('_', '-')}{str(reason).removeprefix(name)}"
        ) from None


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    is_size = isinstance(field.default, ByteSize)
    option = typer.Option(
        help=field.description,
        metavar="SIZE" if is_size else "VALUE",
        show_default=_shown(field.default),
    )
    annotation = (
        Annotated[bool | None, option]
        if field.annotation is bool
        else Annotated[str | None, option]
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _shown(default: object) -> str | bool:
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if type(default) in (int, float):
        return f"{default:g}"
    return isinstance(default, str) and default


_FIELDS = sorted(
    ServerSettings.model_fields.items(), key=lambda item: item[0] not in ("host", "port")
)
serve.__signature__ = inspect.Signature([_parameter(*item) for item in _FIELDS])  # type: ignore[attr-defined]
