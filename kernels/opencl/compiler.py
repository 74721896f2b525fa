"""Builds modules for one device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pyopencl as cl

from gemmserve.kernels.opencl.library import Module


def build_all(context: cl.Context, modules: Iterable[Module]) -> dict[Module, cl.Program]:
    modules = list(modules)
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always leave a log
        programs = pool.map(lambda module: _build(context, module), modules)
        return dict(zip(modules, programs, strict=True))


def divides_exactly(device: cl.Device) -> bool:
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def _build(context: cl.Context, module: Module) -> cl.Program:
    options = ["-w", "-cl-std=CL1.2"]
    if divides_exactly(context.devices[0]):
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    program = cl.Program(context, module.source)
    program.build(options)
    return program
