"""Paths that need a GPU can at least be compiled without one."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gemmserve.kernels.buffers import FLOAT32, INT8
from gemmserve.kernels.opencl.planning.stage import StageForm
from gemmserve.kernels.opencl.runtime.compiler import edit_ptx
from gemmserve.kernels.opencl.source import modules
from gemmserve.kernels.opencl.source.modules import all_modules, tiled_module, untiled_module
from gemmserve.kernels.opencl.tuning import choices
from tests.kernels.opencl.devices import missing

BUILTINS = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")  # Debian's libclc-15


def clang(module, *options):
    if not (compiler := shutil.which("clang-15")):
        missing("clang-15 is not installed")
    command = [compiler, "-x", "cl", "-Wall", "-Wno-unused-function", *options, "-o", "-", "-"]
    result = subprocess.run(command, input=module.source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("path", "options", "function"),
    [
        ("khronos", ["-cl-std=CL3.0"], "dot_4x8packed_ss_int"),
        ("arm", ["-cl-std=CL1.2", "-Dcl_arm_integer_dot_product_int8"], "arm_dot"),
    ],
)
def test_dot_product_extension(path, options, function):
    module = untiled_module(replace(choices.ANY_GPU, path=path), floats=False)
    header = ["-cl-no-stdinc", "-include", "opencl-c.h"]
    assert function in clang(
        module, "-target", "spir64", "-S", "-emit-llvm", "-O0", *header, *options
    )


@pytest.mark.parametrize(
    ("path", "instruction", "target"),
    [
        ("wgmma", "wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.s8", "sm_90a"),
        ("mma", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", "sm_80"),
        ("dp4a", "dp4a.s32.s32", "sm_80"),
    ],
)
def test_nvidia_path(path, instruction, target, tmp_path):
    module = tiled_module(choices.nvidia_tuning(path), INT8, choices.candidates(path, INT8)[1])
    assemble(module, instruction, target, tmp_path)


def test_kernels_of_warps(tmp_path):
    tuning = choices.nvidia_tuning("mma")
    assemble(modules.rotation_module(tuning), "shfl.sync.bfly.b32", "sm_80", tmp_path)
    for depth in modules.TUNED_HEADS:
        instruction = "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32"
        assemble(modules.attention_module(tuning, depth), instruction, "sm_80", tmp_path)
    assemble(modules.chain_module(tuning, 32), "ld.acquire.gpu.global.u32", "sm_80", tmp_path)


def assemble(module, instruction, target, tmp_path):
    """NVIDIA's assembler, if it is installed, then checks the inline PTX."""
    if not BUILTINS.exists():
        missing("libclc is not installed")
    builtins = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(BUILTINS)]
    ptx = clang(module, "-target", "nvptx64-nvidia-nvcl", "-march=sm_80", "-O2", "-S", *builtins)
    # Clang knows only older versions than the driver's compiler would name.
    ptx = re.sub(r"\.version .*", ".version 8.4", ptx).replace("sm_80", target.rstrip("a"))
    ptx = edit_ptx(ptx, module)
    assert re.search(rf"^\s*{instruction} ", ptx, re.MULTILINE)
    if ptxas := shutil.which("ptxas"):
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = [ptxas, f"-arch={target}", "kernel.ptx"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "serialized" not in result.stderr  # wgmma that waits for each instruction


@pytest.mark.parametrize("path", ["wgmma", "mma", "dp4a", "portable"])
def test_every_candidate_is_strict_opencl_1_2(path):
    both = (choices.candidates(path, dtype) for dtype in (FLOAT32, INT8))
    tuning = replace(choices.ANY_GPU, path=path, float_tiles=next(both), integer_tiles=next(both))
    for module in all_modules(tuning):
        options = "-cl-std=CL1.2", "-pedantic-errors", "-fsyntax-only"
        clang(module, "-target", "nvptx64-nvidia-nvcl", *options)


def test_wgmma_has_a_kernel_for_each_form():
    tuning = choices.nvidia_tuning("wgmma")
    module = tiled_module(tuning, INT8, tuning.integer_tiles[0])
    assert module.kernels == [f"tiled_{form.name.lower()}" for form in StageForm]
