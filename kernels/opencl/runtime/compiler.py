"""Builds modules for one device."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pyopencl as cl

from gemmserve.kernels.backend import DeviceFaultError, StoppedError
from gemmserve.kernels.host import default_threads, memory_limit
from gemmserve.kernels.opencl.source.modules import Module
from gemmserve.kernels.opencl.source.paths import compute_capability

_HIDDEN = "//sm_90a "
_SLOW_SECONDS = 1.5  # even a busy machine reads a module from the cache sooner
_MOST_HELPERS, _HELPER_BYTES, _HELPER_SECONDS = 12, 1 << 30, 300


class GroupTooLargeError(DeviceFaultError):
    pass


def build_each(
    context: cl.Context, modules: Sequence[Module], is_wanted: Callable[[], bool] = lambda: True
) -> Iterator[Future[cl.Program]]:
    """Each module's program or error, in order, as soon as it is there.

    A process compiles one module at a time. NVIDIA's driver has a cache on disk, though. So once a
    build is slow, which shows that this cache is cold, other processes fill it with the rest.
    """
    device = context.devices[0]
    count = min(default_threads() - 1, memory_limit() // _HELPER_BYTES - 1, _MOST_HELPERS)
    slow = _SLOW_SECONDS if count > 0 and compute_capability(device) > (0, 0) else None
    helped: dict[Module, Future[object]] = {}
    with ThreadPoolExecutor(1) as builder, ThreadPoolExecutor(max(count, 1)) as helpers:
        for place, module in enumerate(modules):
            if not is_wanted():
                helpers.shutdown(cancel_futures=True)
                raise StoppedError
            if module in helped and not helped[module].cancel():
                wait([helped[module]])
            build = builder.submit(_build, context, module)
            if not wait([build], slow).done and not helped:
                rest = modules[place + 1 :]
                helped = {one: helpers.submit(_build_elsewhere, device, one) for one in rest}
            wait([build])
            yield build


def _build_elsewhere(device: cl.Device, module: Module) -> object:
    """Whatever goes wrong there, our own build will meet and report."""
    place = cl.get_platforms().index(device.platform), device.platform.get_devices().index(device)
    command, task = [sys.executable, "-P", "-m", __name__], pickle.dumps((place, module))
    return subprocess.run(command, input=task, capture_output=True, timeout=_HELPER_SECONDS)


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
    # It is only a log. `catch_warnings` would undo the filters that other threads set meanwhile.
    warnings.filterwarnings("ignore", category=cl.CompilerWarning)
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


if __name__ == "__main__":
    (_platform, _index), _module = pickle.load(sys.stdin.buffer)
    _build(cl.Context([cl.get_platforms()[_platform].get_devices()[_index]]), _module)
