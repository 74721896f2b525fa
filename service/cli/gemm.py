"""`gemmserve gemm`: multiplies .npy files, with no server."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from gemmserve.engine.api.engine import Engine
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.dtypes import is_8_bit
from gemmserve.kernels.buffers import Array
from gemmserve.service.cli.flags import Device, flag
from gemmserve.service.wire import npy


def gemm(
    a: Annotated[Path, typer.Argument(help="[…, M, K], as .npy")],
    b: Annotated[Path, typer.Argument(help="[…, K, N]")],
    c: Annotated[Path | None, typer.Argument(help="Added to the product.")] = None,
    alpha: Annotated[float, flag("N", "Multiplies the product.")] = 1.0,
    beta: Annotated[float, flag("N", "Multiplies c.")] = 1.0,
    transpose_a: Annotated[bool, typer.Option("--transpose-a", help="a is […, K, M].")] = False,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="b is […, N, K].")] = False,
    output: Annotated[
        Path | None, flag("FILE", "Save the result instead of printing it.", "--output", "-o")
    ] = None,
    device: Device = "cpu",  # one product does not repay a GPU's start
) -> None:
    """Multiply .npy files, with no server.

    This computes alpha·AB + beta·c. Two 8-bit operands give int32, and all others float32.
    """
    if c and not output and not c.exists():
        raise GemmserveError(
            f"there is no {c} to add to the product; to save the result, use -o {c}"
        )
    left, right, addend = _load(a), _load(b), _as_floats(c, _load(c)) if c else None
    if not (is_8_bit(left.dtype) and is_8_bit(right.dtype)):
        left, right = _as_floats(a, left), _as_floats(b, right)
    kinds = {"cpu": "cpu", "auto": "auto"}.get(device.lower(), "cpu,opencl")
    try:
        with Engine(devices=kinds) as engine:
            result = engine.gemm(
                left,
                right,
                c=addend,
                alpha=alpha,
                beta=beta,
                transpose_a=transpose_a,
                transpose_b=transpose_b,
                device=device,
            )
    except GemmserveError as error:
        raise GemmserveError(str(error).replace("transpose_", "--transpose-")) from None
    if output is None:
        print(result.data)
        return
    with output.open("wb") as file:
        np.save(file, result.data)


def _load(path: Path) -> Array:
    return npy.decode(path.read_bytes(), str(path))


def _as_floats(path: Path, array: Array) -> Array:
    """Whole numbers are often saved as int64 by no choice of the user's."""
    if array.dtype.kind not in "iu":
        return array
    if not np.array_equal(floats := array.astype(np.float32), array):
        raise GemmserveError(f"{path} holds integers that float32 would round; convert it yourself")
    return floats
