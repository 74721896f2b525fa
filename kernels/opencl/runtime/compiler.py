"""Builds modules for one device."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError
from gemmserve.kernels.opencl.source.modules import Module
from gemmserve.kernels.opencl.source.paths import compute_capability

_HIDDEN = "//sm_90a "


class GroupTooLargeError(DeviceFaultError):
    pass


def build_each(context: cl.Context, modules: Iterable[Module]) -> Iterator[Future[cl.Program]]:
    """Each module's program or error, in order, as soon as it is there."""
    # Other compilers take turns anyway, or crash when they do not.
    is_nvidia = compute_capability(context.devices[0]) > (0, 0)
    threads = min(os.cpu_count() or 1, 16) if is_nvidia else 1
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always leave a log
        for future in [pool.submit(_build, context, module) for module in modules]:
            wait([future])
            yield future


def edit_ptx(ptx: str, module: Module) -> str:
    """Says what OpenCL C has no words for."""
    if _HIDDEN in ptx:  # see cl/ring.cl
        ptx = re.sub(r"\.target sm_90\w*", ".target sm_90a", ptx).replace(_HIDDEN, "")
    return re.sub(r"\.reqntid.*", rf"\g<0>\n.minnctapersm {module.residents}", ptx)


def _build(context: cl.Context, module: Module) -> cl.Program:
    # Compilers declare the Khronos dot product only for later versions of the language.
    is_later = "KHRONOS=1" in module.macros and context.devices[0].version.startswith("OpenCL 3")
    options = ["-w", "-cl-std=CL3.0" if is_later else "-cl-std=CL1.2"]
    if context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    program = cl.Program(context, module.source)
    program.build(options)
    if module.residents > 1 or _HIDDEN in module.source:
        ptx = edit_ptx(bytes(program.binaries[0]).decode(), module)  # NVIDIA's binary is text
        program = cl.Program(context, context.devices, [ptx.encode()])
        program.build(options)
    _check_group_size(program, context.devices[0], module)
    return program


def _check_group_size(program: cl.Program, device: cl.Device, module: Module) -> None:
    """A kernel that needs many registers may take fewer work-items than its device's limit."""
    if compute_capability(device) > (0, 0):
        return  # NVIDIA's compiler fits the registers to the group, and its driver always says 256
    for kernel in program.all_kernels():
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        if most < module.threads:
            raise GroupTooLargeError(
                f"{kernel.function_name} takes work-groups of at most {most}, not {module.threads}"
            )
