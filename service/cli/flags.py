"""The flags that several commands have, so that each reads the same in all of them."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def flag(placeholder: str, text: str, *names: str, **checks: Any) -> Any:
    """An option that takes a value. Its help shows `placeholder` in place of a Python type."""
    return typer.Option(*names, metavar=placeholder, help=text, **checks)


# A command that only a server can carry out has a default URL. Any other works in its own process.
Url = Annotated[str, flag("URL", "The server. Its key is read from GEMMSERVE_API_KEY.")]
OptionalUrl = Annotated[str | None, flag("URL", "Use this server, instead of working without one.")]
Store = Annotated[str | None, flag("FOLDER", "Without --url: the store, by default that of serve.")]
Device = Annotated[str, flag("DEVICE", "Where to run: auto, cpu, opencl or a device's id.")]
Devices = Annotated[
    str | None, flag("KINDS", "auto, cpu or cpu,opencl, as for serve.", "--devices")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
