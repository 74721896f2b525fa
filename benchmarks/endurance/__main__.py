"""python -m benchmarks.endurance TRIAL: prints its figures, and fails on any wrong answer."""

from __future__ import annotations

import typer

from benchmarks.endurance.bodies import flood, parsing
from benchmarks.endurance.crashes import full_disk, kills
from benchmarks.endurance.growth import growth
from benchmarks.endurance.overload import fairness, overload
from benchmarks.endurance.soak import soak

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for trial in (overload, fairness, parsing, flood, kills, full_disk, soak, growth):
    app.command()(trial)
app()
