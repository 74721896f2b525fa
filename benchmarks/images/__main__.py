"""python -m benchmarks.images TRIAL"""

from __future__ import annotations

import typer

from benchmarks.images.fidelity import fidelity
from benchmarks.images.speed import speed

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for trial in (fidelity, speed):
    app.command()(trial)
app()
