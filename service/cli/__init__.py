"""The `gemmserve` command. Only `serve` loads the web stack, so that the others start sooner."""

from __future__ import annotations

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.cli import (
    bench,
    compare,
    devices,
    embed,
    gemm,
    push,
    serve,
    stored,
    tune,
    verify,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(serve.serve)
app.command()(push.push)
app.command("list")(stored.list_stored)
for command in (
    *(stored.describe, stored.history, stored.rollback, stored.remove),
    *(embed.embed, gemm.gemm, compare.compare),
    *(verify.verify, devices.devices, bench.bench, tune.tune),
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gemmserve {version('gemmserve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves text, image, ONNX and .tflite models, with the same bytes on every device.

    \b
    To begin:
      gemmserve serve --model sentence-transformers/all-MiniLM-L6-v2
      curl localhost:8000/v1/embeddings -d '{"input": "a cat on a mat"}'
    """


def main() -> None:
    if not sys.stderr.isatty():  # a download's bars would break the lines of a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="gemmserve")
    except GemmserveError as error:
        sys.exit(f"gemmserve: {error}")
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"gemmserve: {reason}")
