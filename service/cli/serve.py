"""`gemmserve serve`. Its flags are the fields of the server's settings."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from gemmserve.service.settings import ServerSettings, read_settings

_SOURCES = tuple[str, ...]
_FLAG_TYPES: dict[object, Any] = {bool: bool, _SOURCES: list[str]}


def serve(**flags: str | list[str] | None) -> None:
    """Start a server, for HTTP and optionally gRPC.

    Each flag can also be set by a variable, such as GEMMSERVE_PORT.
    """
    from gemmserve.service import server

    server.serve(read_settings(**flags))


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Its value stays text, for the settings to check, and is None unless the flag is given."""
    shown = _shown(field.default)
    option = typer.Option(
        help=f"{field.description}  [default: {shown}]" if shown else field.description,
        metavar=_placeholder(field),
    )
    annotation = Annotated[_FLAG_TYPES.get(field.annotation, str) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _placeholder(field: FieldInfo) -> str:
    kinds: dict[object, str] = {ByteSize: "SIZE", int: "N", int | None: "N", float: "N"}
    kinds[_SOURCES] = "[NAME=]SOURCE"
    return "FILE" if field.annotation == Path | None else kinds.get(field.annotation, "TEXT")


def _shown(default: object) -> str:
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if type(default) in (int, float):
        return f"{default:g}"
    return default if isinstance(default, str) else ""


_FIELDS = sorted(
    ServerSettings.model_fields.items(), key=lambda item: item[0] not in ("model", "host", "port")
)
serve.__signature__ = inspect.Signature([_parameter(*item) for item in _FIELDS])  # type: ignore[attr-defined]
