"""Finds OpenCL devices, or says why there are none."""

from __future__ import annotations

import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

POCL = "Portable Computing Language"  # the name of its platform

_DEVICE_FOLDER = Path("/dev")
# What the kernel drivers of GPUs put there: NVIDIA, AMD and Intel, Arm, Qualcomm, WSL and others.
_GPU_FILES = ("nvidia*", "nvhost-*", "dri/renderD*", "kfd", "mali*", "kgsl*", "dxg", "galcore")

_NO_GPU = (
    "No GPU is visible to this process. In a container, pass one in: `--gpus all` for NVIDIA, or "
    "`--device /dev/dri` (and `--device /dev/kfd` for AMD)."
)
_NO_DRIVER = (
    "No OpenCL driver offers a GPU. Install your vendor's: NVIDIA's comes with its display driver "
    "and needs the line `libnvidia-opencl.so.1` in /etc/OpenCL/vendors/nvidia.icd; AMD's is "
    "rocm-opencl-runtime; Intel's is intel-opencl-icd; Arm's is the board's libmali. This user "
    "must also be allowed to open the GPU, usually through the group `render` or `video`."
)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    platform: str
    driver_version: str
    is_gpu: bool
    memory_bytes: int
    max_allocation_bytes: int
    handle: cl.Device = field(repr=False)


@dataclass(frozen=True)
class Discovery:
    devices: tuple[DeviceInfo, ...]  # GPUs first
    problem: str | None  # why none of them is a GPU, and how to get one


def discover(*, gpus_only: bool = False) -> Discovery:
    """Lists each device once. With `gpus_only`, a machine without a GPU loads no driver at all.

    That matters because listing platforms loads every installed driver, and one that runs on the
    CPU brings a whole compiler into memory.
    """
    sees_gpu = sys.platform != "linux" or any(any(_DEVICE_FOLDER.glob(n)) for n in _GPU_FILES)
    problem = _NO_DRIVER if sees_gpu else _NO_GPU
    if (gpus_only and not sees_gpu) or _drivers_are_hidden():
        return Discovery((), problem)
    listed, complaints = _list_devices()
    found = [info for info in listed if info.is_gpu or not gpus_only]
    found.sort(key=lambda info: not info.is_gpu)
    if found and found[0].is_gpu:
        return Discovery(tuple(found), None)
    if gpus_only:
        complaints.pop(POCL, None)
    elif POCL in complaints and not found:  # it needs no GPU, so the lack of one is no cause
        problem = ""
    return Discovery(tuple(found), " ".join([*complaints.values(), problem]).strip())


def _drivers_are_hidden() -> bool:
    """pyopencl's loader adds drivers from its own package even to an empty OCL_ICD_VENDORS."""
    folder = os.environ.get("OCL_ICD_VENDORS")
    return bool(folder and Path(folder).is_dir() and not any(Path(folder).glob("*.icd")))


def _list_devices() -> tuple[list[DeviceInfo], dict[str, str]]:
    """With what went wrong, by the name of each platform that offers nothing.

    A loader may list a platform twice, or two versions of it. Twin cards in one both count.
    """
    import pyopencl as cl

    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how a loader says that it has no driver
        return [], {}
    distinct: dict[tuple[str, str, int], DeviceInfo] = {}
    complaints = {}
    for platform in platforms:
        name, cause = platform.name.strip(), ""
        try:
            devices = [_describe(d) for d in platform.get_devices() if d.available]
        except cl.Error as error:  # one broken driver must not hide the others
            devices, cause = [], f" ({error})"
        if not devices:
            cure = _pocl_cure() if name == POCL else ""
            complaints[name] = f"The OpenCL driver {name} offers no device{cause}.{cure}"
        twins: Counter[str] = Counter()
        for info in devices:
            model = info.name if info.is_gpu else "the CPU, whose name varies with the version"
            twins[model] += 1
            distinct.setdefault((name, model, twins[model]), info)
    return list(distinct.values()), complaints


def _pocl_cure() -> str:
    """PoCL hides its devices, without a word, if it cannot make the folder of its cache."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("POCL_CACHE_DIR") or Path(base, "pocl", "kcache"))
    if os.path.isdir(folder) and os.access(folder, os.W_OK):
        return ""
    return f" It cannot write its cache in {folder}; set POCL_CACHE_DIR to a folder that it can."


def _describe(device: cl.Device) -> DeviceInfo:
    import pyopencl as cl

    return DeviceInfo(
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        platform=device.platform.name.strip(),
        driver_version=device.driver_version,
        is_gpu=device.type & (cl.device_type.GPU | cl.device_type.CPU) == cl.device_type.GPU,
        memory_bytes=device.global_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        handle=device,
    )
