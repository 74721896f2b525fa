"""How the files of cl/ are put together into modules."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from gemmserve.kernels.buffers import FLOAT32, INT8, UINT8, DType
from gemmserve.kernels.opencl.source.paths import NVIDIA_PATHS, TENSOR_PATHS
from gemmserve.kernels.opencl.source.records import KERNEL, read_source
from gemmserve.kernels.opencl.source.tiles import WARPGROUP, Tile, Tuning

_TILED_FILES = {
    "portable": "multiply_portable slab tiled",
    "mma": "tensor_cores multiply_mma slab tiled",
    "wgmma": "tensor_cores ring wgmma slab pipeline",
}
TUNED_HEADS = (32, 64)  # the sizes that attention has kernels of their own for
CHAIN_SLOTS = 64  # the most buffers of a chain
_FLOAT_THREADS = 128
_REGISTERS, _STAGE_REGISTERS = 65536, 72  # of a Hopper's unit; that a work-item needs beside sums


@dataclass(frozen=True)
class Module:
    """What is built into one OpenCL program."""

    files: tuple[str, ...]
    macros: tuple[str, ...]  # NAME=value
    threads: int  # in a work-group of each of its kernels
    residents: int = 1  # as in Tile

    @property
    def source(self) -> str:
        definitions = [f"#define {macro.replace('=', ' ', 1)}\n" for macro in self.macros]
        texts = [f'#line 1 "{name}.cl"\n{read_source(name)}' for name in self.files]
        return "".join(definitions + texts)

    @property
    def kernels(self) -> list[str]:
        return [name for name, _ in KERNEL.findall(self.source)]


def _module(tuning: Tuning, floats: bool, threads: int, files: str, *macros: str) -> Module:
    path = "portable" if floats else tuning.path
    switches = {
        "IS_GPU": tuning.is_gpu,
        "FLOAT_SUMS": floats,
        "THREADS": threads,
        "NVIDIA": path in NVIDIA_PATHS,
        "TENSOR_CORES": path in TENSOR_PATHS,
        "KHRONOS": path == "khronos",
        "ARM": path == "arm",
    }
    shared = tuple(f"{name}={value:d}" for name, value in switches.items())
    return Module(("common", "dot", *files.split()), shared + macros, threads)


@cache
def steps_module(tuning: Tuning) -> Module:
    files = "curves elementwise expression reductions axes lstm pack transformers"
    attention = "attention float_attention integer_attention"
    return _module(tuning, False, tuning.group, f"{files} {attention}")


@cache
def rotation_module(tuning: Tuning) -> Module:
    """Only for a path of tensor cores, like the next."""
    return replace(
        _module(tuning, False, 256, "curves warps rotation_warps rotation_kernels"), residents=4
    )


@cache
def attention_module(tuning: Tuning, depth: int) -> Module:
    files = "warps attention attention_tiles attention_mma attention_kernels"
    module = _module(tuning, False, 128, files, f"DEPTH={depth}")
    return replace(module, residents=4 if depth == 32 else 3)  # with more, registers would spill


@cache
def chain_module(tuning: Tuning, depth: int) -> Module:
    files = "curves warps rotation_warps attention attention_tiles attention_mma"
    names = [f"slot{index}" for index in range(CHAIN_SLOTS)]
    arguments = ", ".join(f"global void *{name}" for name in names)
    macros = f"SLOTS={CHAIN_SLOTS}", f"SLOT_NAMES={', '.join(names)}", f"SLOT_ARGUMENTS={arguments}"
    files += " stage emit operands few_rows chain"
    return _module(tuning, False, 256, files, f"DEPTH={depth}", *macros)


@cache
def untiled_module(tuning: Tuning, floats: bool) -> Module:
    if floats:  # smaller groups spread a skinny product over more units, in less local memory
        threads = min(tuning.group, _FLOAT_THREADS)
        return _module(tuning, True, threads, "stage emit operands skinny_float depthwise")
    return _module(tuning, False, tuning.group, "stage emit operands skinny depthwise")


@cache
def tiled_module(tuning: Tuning, dtype: DType, tile: Tile) -> Module:
    sizes = {"TILE_M": tile.rows, "TILE_N": tile.columns, "TILE_K": tile.depth}
    sizes |= {"PART_M": tile.part[0], "PART_N": tile.part[1], "STAGES": tile.stages}
    sizes |= {"FEEDERS": tile.threads, "SLAB_COLUMNS": tile.columns}
    operands = []
    if tile.multiply == "wgmma":
        sizes |= {"FEEDERS": WARPGROUP, "SLAB_COLUMNS": 32}
        sizes["FETCHER_REGISTERS"], sizes["MULTIPLIER_REGISTERS"] = _share_registers(tile)
        operands = _wgmma_operands(tile.columns)
    macros = [f"{name}={size}" for name, size in sizes.items()]
    files = f"stage emit operands feed {_TILED_FILES[tile.multiply]}"
    module = _module(tuning, dtype == FLOAT32, tile.threads, files, *macros, *operands)
    return replace(module, residents=tile.residents)


def _share_registers(tile: Tile) -> tuple[int, int]:
    """For a work-item that fetches and one that multiplies, or zeros if equal shares will do."""
    equal = _REGISTERS // (tile.residents * tile.threads) // 8 * 8
    if equal >= tile.columns // 2 + _STAGE_REGISTERS:
        return 0, 0
    fetcher = max(56, 24 + tile.rows // 4)
    return fetcher, (equal + (equal - fetcher) // (tile.rows // 64)) // 8 * 8


def _wgmma_operands(columns: int) -> list[str]:
    """One instruction names up to 128 registers, which C's preprocessor cannot count out."""
    count = columns // 2
    names = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+r"(sums[{i // 4}][{i % 4}])' for i in range(count))
    return [
        f'SHAPE="m64n{columns}k32"',
        f'SUM_NAMES="{{{names}}}, %{count}, %{count + 1}"',
        f"SUM_OPERANDS(sums)={operands}",
    ]


def all_modules(tuning: Tuning) -> list[Module]:
    tiled = (
        tiled_module(tuning, dtype, tile)
        for dtype in (UINT8, INT8, FLOAT32)
        for tile in tuning.tiles(dtype)
    )
    untiled = (untiled_module(tuning, floats) for floats in (False, True))
    modules = [steps_module(tuning), *untiled, *dict.fromkeys(tiled)]
    if tuning.has_tensor_cores:
        modules += [rotation_module(tuning), *(attention_module(tuning, d) for d in TUNED_HEADS)]
        modules += [chain_module(tuning, depth) for depth in TUNED_HEADS]
    return modules
