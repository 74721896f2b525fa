"""What Python callers can run by name: the operators, and `infer`, which is used like one."""

from __future__ import annotations

from gemmserve.engine import ops
from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.errors import invalid, suggest

RUNNABLE: dict[str, type[Operator]] = {**ops.OPERATORS, Infer.name: Infer}


def find_operator(name: str) -> type[Operator]:
    if name.lower() not in RUNNABLE:
        raise invalid("operator", f"is unknown; {suggest(name, RUNNABLE)}")
    return RUNNABLE[name.lower()]
