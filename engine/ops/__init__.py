"""The operators. To add one, write its file and name it here."""

from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.ops.concat import Concat
from gemmserve.engine.ops.conv import Conv
from gemmserve.engine.ops.gemm import Gemm
from gemmserve.engine.ops.qlstm import Qlstm
from gemmserve.engine.ops.reduce import Reduce
from gemmserve.engine.ops.requantize import Requantize

_ALL: tuple[type[Operator], ...] = (Gemm, Conv, Concat, Qlstm, Reduce, Requantize)
OPERATORS = {operator.name: operator for operator in _ALL}
