"""The operators. To add one, write its file and name it here."""

from gemmserve.engine.errors import invalid, suggest
from gemmserve.engine.functions.concat import Concat
from gemmserve.engine.functions.conv import Conv
from gemmserve.engine.functions.gemm import Gemm
from gemmserve.engine.functions.operator import Operator
from gemmserve.engine.functions.qlstm import Qlstm
from gemmserve.engine.functions.reduce import Reduce
from gemmserve.engine.functions.requantize import Requantize

_ALL: tuple[type[Operator], ...] = (Gemm, Conv, Concat, Qlstm, Reduce, Requantize)
OPERATORS = {operator.name: operator for operator in _ALL}


def find_operator(name: str) -> type[Operator]:
    if name.lower() not in OPERATORS:
        raise invalid("operator", f"is unknown; {suggest(name, OPERATORS)}")
    return OPERATORS[name.lower()]
