"""The ways to multiply 8-bit values, and which of them a device has."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

# Fastest first.
PATHS = ("wgmma", "mma", "dp4a", "khronos", "arm", "portable")
TENSOR_PATHS, NVIDIA_PATHS = PATHS[:2], PATHS[:3]


def compute_capability(device: cl.Device) -> tuple[int, int]:
    """NVIDIA's generation of a device, or (0, 0) for another vendor's."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def paths_offered(device: cl.Device) -> list[str]:
    """What the device claims to support, fastest first. The self-test has the last word."""
    extensions, capability = device.extensions.split(), compute_capability(device)
    offered = {
        "wgmma": capability == (9, 0),
        "mma": capability >= (8, 0),
        "dp4a": capability >= (6, 1),
        "khronos": "cl_khr_integer_dot_product" in extensions,
        "arm": "cl_arm_integer_dot_product_int8" in extensions,
        "portable": True,
    }
    return [path for path in PATHS if offered[path]]
