"""The same work in PyTorch on CUDA, replayed as a graph so that launching costs it nothing."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from benchmarks.gpu import programs
from gemmserve.kernels.buffers import FLOAT32, Constant

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.benchmark = True

_INT_MM_LEAST_ROWS = 17


def _on_device(constant: Constant) -> torch.Tensor:
    return torch.from_numpy(constant.load().copy()).cuda()


@torch.inference_mode()
def _seconds_each(call: Callable[[int], object], repeats: int, rounds: int) -> float:
    call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(repeats):
            call(turn)
    times = []
    for _ in range(rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times[1:])


def product(case: programs.Gemm | programs.Conv, repeats: int, rounds: int) -> tuple[str, float]:
    """The peer's name and its seconds."""
    x = _on_device(case.step().input)
    if isinstance(case, programs.Conv):
        x, w = (t.half().permute(0, 3, 1, 2) / 128 for t in (x, _on_device(case.step().weights)))
        return "cuDNN float16", _seconds_each(
            lambda _: torch.conv2d(x, w, padding=1), repeats, rounds
        )
    weights = [_on_device(case.step(turn).weights)[0].T for turn in range(case.copies)]
    name, multiply = "cuBLAS float32", torch.mm
    if case.output != FLOAT32:
        name, multiply = "torch._int_mm", torch._int_mm
        if case.rows < _INT_MM_LEAST_ROWS:
            name, x = f"{name}, 32 rows", x[:, :1].repeat(1, 32, 1)
    return name, _seconds_each(lambda i: multiply(x[0], weights[i % case.copies]), repeats, rounds)


def resnet50(images: int, rounds: int) -> float:
    import torchvision

    layout = torch.channels_last
    model = torchvision.models.resnet50().eval().cuda().half().to(memory_format=layout)
    x = torch.randn(images, 3, 224, 224).cuda().half().to(memory_format=layout)
    return _seconds_each(lambda _: model(x), 1, 5 * rounds)


def bandwidth(rounds: int) -> float:
    """Bytes read and written a second by a large copy."""
    source = torch.rand(1 << 27, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds_each(lambda _: torch.neg(source, out=target), 4, rounds)
