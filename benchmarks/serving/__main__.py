"""python -m benchmarks.serving TRIAL: prints its figures, and fails on any wrong answer."""

from __future__ import annotations

import typer

from benchmarks.serving.bodies import flood, parsing
from benchmarks.serving.crashes import full_disk, kills
from benchmarks.serving.growth import growth
from benchmarks.serving.over_grpc import over_grpc
from benchmarks.serving.overload import fairness, overload
from benchmarks.serving.replica import replica
from benchmarks.serving.soak import soak
from benchmarks.serving.wire import wire

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for trial in (wire, replica, overload, fairness, parsing, flood, kills, full_disk, soak, growth):
    app.command()(trial)
app.command("grpc")(over_grpc)
app()
