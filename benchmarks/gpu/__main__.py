"""Prints the table of docs/devices.md. The peer's columns need PyTorch with CUDA."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from importlib.util import find_spec

from benchmarks.gpu.ours import Ours
from benchmarks.gpu.programs import Conv, Gemm, resnet50
from gemmserve.kernels import opencl
from gemmserve.kernels.buffers import FLOAT32, INT32

CASES = (
    *(Gemm(size, size, size) for size in (1024, 4096, 8192)),
    *(Gemm(size, size, size, INT32) for size in (4096, 8192)),
    Gemm(128, 768, 3072),
    Gemm(32, 4096, 4096),
    Gemm(32, 4096, 4096, copies=10),
    Gemm(1000, 3000, 5000),
    Gemm(1, 8192, 8192, copies=4),
    Conv(64, 56, 64),
    Conv(64, 14, 256),
    *(Gemm(size, size, size, FLOAT32) for size in (1024, 4096)),
)
ROW = "{:<38} {:>9} {:>8} {:>9} {:>6}  {:<24} {}"
REPEATS = 20


def row(case: object, operations: int, ours: float, theirs: float, peer: str, note: str) -> str:
    figures = (f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}") if theirs else ("", "")
    speed = f"{operations / ours / 1e12:.1f}"
    return ROW.format(str(case), f"{ours * 1e6:.1f}", speed, *figures, peer, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=opencl.PATHS, help="default: the fastest that works")
    parser.add_argument("--rounds", type=int, default=5, help="timings to take the median of")
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()
    found = opencl.discover(gpus_only=True)
    if not found.devices:
        sys.exit(found.problem)
    backend, rounds = opencl.OpenClBackend(found.devices[0], options.path), options.rounds
    ours, peer = Ours(backend, rounds), None
    print(f"{backend.info.name}, driver {backend.info.driver_version}, path {backend.path}")
    if not options.no_peer and find_spec("torch") and import_module("torch").cuda.is_available():
        peer = import_module("benchmarks.gpu.peer")
        print(f"a large copy moves {peer.bandwidth(rounds) / 1e9:.0f} GB/s")

    print(ROW.format("case", "µs", "TOP/s", "peer µs", "ratio", "peer", "kernel"))
    all_right = True
    for case in CASES:
        kernel, right = ours.check(case.step())
        seconds = ours.seconds_each([case.step(turn) for turn in range(REPEATS)])
        name, theirs = peer.product(case, REPEATS, rounds) if peer else ("", 0)
        print(
            row(case, case.step().operations, seconds, theirs, name, kernel if right else "WRONG")
        )
        all_right &= right
    for images in (1, 64):
        seconds, wall, right = ours.resnet50(images)
        name, theirs = ("PyTorch float16", peer.resnet50(images, rounds)) if peer else ("", 0)
        note = f"{wall * 1e6:.0f} µs with transfers" if right else "WRONG"
        operations = resnet50(images).operations
        print(row(f"ResNet-50, batch {images}", operations, seconds, theirs, name, note))
        all_right &= right
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
