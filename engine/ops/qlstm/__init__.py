"""`qlstm`, the integer LSTM: its fields, the checks of its operands, and its steps."""

from gemmserve.engine.ops.qlstm.layer import Qlstm

__all__ = ["Qlstm"]
