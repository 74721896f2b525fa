"""PyTorch's tensors, taken as they are. Whoever holds one has imported PyTorch, so we never do."""

from __future__ import annotations

import sys
from typing import Any

from gemmserve.engine.errors import invalid


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_type_name(value: object) -> str | None:
    """`uint8` for `torch.uint8`, and None for what is no type of PyTorch's."""
    is_type = isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))
    return str(value).removeprefix("torch.") if is_type else None


def torch_data(tensor: Any, field: str) -> Any:
    """An array that shares the tensor's memory where it can."""
    if tensor.device.type != "cpu":
        raise invalid(field, f"is on the device {tensor.device}; call its .cpu() first")
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks bfloat16
        tensor = tensor.float()
    return tensor.numpy(force=True)


def torch_quantization(tensor: Any) -> dict[str, Any]:
    """The fields of a tensor object, for a tensor that PyTorch has quantized."""
    if "per_tensor" in str(tensor.qscheme()):
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }
