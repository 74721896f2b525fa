"""The integer LSTM of `qlstm`, as a node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gemmserve.engine.compile.builder import Value
from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.graph.view import View
from gemmserve.engine.ops.qlstm.layer import Qlstm
from gemmserve.engine.tensors.tensor import TensorInfo


@dataclass(frozen=True)
class FixedLstm(Operation):
    """x, the output state, the cell state and then weights, each named in `tensors`.

    It gives every step's output, and both states after the last step.
    """

    tensors: tuple[tuple[str, Quantization | None], ...]  # qlstm's field. A bias has no scale
    numbers: tuple[tuple[str, float], ...]  # its other fields
    hidden_zero_point: int
    batch_first: bool = False

    def lower(self, node: NodeContext) -> list[View]:
        builder, rank = node.builder, node.operand(0).rank
        swapped = self.batch_first and rank == 3
        order = (1, 0, 2) if swapped else tuple(range(rank))
        fields: dict[str, Any] = dict(self.numbers)
        for index, (name, quantization) in enumerate(self.tensors):
            view = node.operand(index)
            if quantization and quantization.dtype != view.dtype:
                raise malformed(f"its {name} is {view.dtype}, and not {quantization.dtype}")
            value = view.arranged(builder, None if index else order).value
            raw = TensorInfo(value.shape, value.dtype)
            fields[name] = Value(
                value.buffer, quantization.of(value.shape) if quantization else raw
            )
        node.mixes_rows |= rank == 3 and not swapped
        node.mixes_rows |= any(map(node.varies, range(3, len(self.tensors))))
        layer = Qlstm.parse(fields | {"hidden_state_zero_point": self.hidden_zero_point})
        output, *states = layer.lower(builder).results.values()
        return [View.of(output, order), *map(View.of, states)]
