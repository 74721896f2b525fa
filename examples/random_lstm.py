"""Random `qlstm` requests, scaled so that the gates stay in their sensitive range.

It shows every field of each variant. The tests and the benchmarks both draw their cases from it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gemmserve import Tensor


class Variant(NamedTuple):
    cifg: bool = False
    peephole: bool = False
    projection: bool = False
    layer_norm: bool = False

    def __str__(self) -> str:
        return "+".join(name for name, on in self._asdict().items() if on) or "plain"


def random_lstm(
    variant: Variant, steps: int, batch: int, features: int, cells: int, outputs: int, seed: int = 0
) -> dict[str, Any]:
    """Every field of a request. `outputs` counts only with a projection."""
    rng = np.random.default_rng(seed)
    outputs = outputs if variant.projection else cells

    def tensor(dtype: str, shape: tuple[int, ...], spread: float, zero_point: int = 0) -> Tensor:
        """Gaussian, with a real deviation of about `spread`."""
        high = np.iinfo(dtype).max
        data = np.clip(rng.normal(zero_point, high / 4, shape).round(), -high, high).astype(dtype)
        return Tensor(data, spread * 4 / high * rng.uniform(0.8, 1.2), zero_point)

    def bias(length: int, spread: float) -> Tensor:
        return Tensor(rng.normal(0, spread, length).astype(np.int32))

    def zero_point() -> int:
        return int(rng.integers(-20, 21))

    state = tensor("int8", (batch, outputs), 0.25, zero_point())
    fields: dict[str, Any] = {
        "input": tensor("int8", (steps, batch, features), 1, zero_point()),
        "output_state_in": state,
        "cell_state_in": Tensor(
            tensor("int16", (batch, cells), 1).data // 4, 2.0 ** rng.integers(-13, -9)
        ),
        "hidden_state_scale": float(np.asarray(state.scale)),
        "hidden_state_zero_point": state.zero_point,
    }
    for gate in ("input", "forget", "cell", "output")[variant.cifg :]:
        fields[f"input_to_{gate}_weights"] = tensor("int8", (cells, features), features**-0.5)
        fields[f"recurrent_to_{gate}_weights"] = tensor("int8", (cells, outputs), 2 * outputs**-0.5)
        fields[f"{gate}_gate_bias"] = bias(
            cells, 5e6 if variant.layer_norm else 500 * math.sqrt(features)
        )
        if variant.peephole and gate != "cell":
            fields[f"cell_to_{gate}_weights"] = tensor("int16", (cells,), 0.3)
        if variant.layer_norm:
            fields[f"{gate}_layer_norm_weights"] = tensor("int16", (cells,), 1)
            fields[f"{gate}_intermediate_scale"] = float(np.float32(rng.uniform(2e-4, 2e-3)))
    if variant.projection:
        fields["projection_weights"] = tensor("int8", (outputs, cells), cells**-0.5)
        fields["projection_bias"] = bias(outputs, 200 * math.sqrt(cells))
        fields |= {"hidden_state_scale": 0.007, "hidden_state_zero_point": zero_point()}
    return fields
