"""python -m benchmarks.text TRIAL"""

from __future__ import annotations

import typer

from benchmarks.text.costs import growth, length, start
from benchmarks.text.fidelity import fidelity
from benchmarks.text.served import http
from benchmarks.text.speed import speed

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for trial in (fidelity, speed, http, start, growth, length):
    app.command()(trial)
app()
