"""The same work in PyTorch on CUDA, replayed as a graph so that launching costs it nothing."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch.fx.experimental.optimization import fuse

from benchmarks.kernels.gpu import cases
from benchmarks.peers import resnet_torch
from gemmserve.kernels.buffers import FLOAT32, Buffer

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.benchmark = True

VERSION = torch.__version__
_INT_MM_LEAST_ROWS = 17


def _on_device(constant: Buffer) -> torch.Tensor:
    return torch.from_numpy(cases.array_of(constant).copy()).cuda()


def _seconds_each(call: Callable[[int], object], pace: cases.Pace) -> float:
    """Like ours, each round starts behind other work."""
    graph, head_start = torch.cuda.CUDAGraph(), torch.zeros(2560, 2560, device="cuda")
    with torch.inference_mode():
        call(0)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            for turn in range(pace.repeats):
                call(turn)
    times: list[float] = []
    for _ in range(pace.rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.mm(head_start, head_start)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
        time.sleep(pace.rest * times[-1])
    return statistics.median(times[1:]) / pace.repeats


def product(case: cases.Gemm | cases.Conv) -> tuple[str, float]:
    """The peer's name and its seconds."""
    x = _on_device(case.step().input)
    if isinstance(case, cases.Conv):
        x, w = (t.half().permute(0, 3, 1, 2) / 128 for t in (x, _on_device(case.step().weights)))
        return "cuDNN float16", _seconds_each(lambda _: torch.conv2d(x, w, padding=1), case.pace)
    weights = [_on_device(case.step(turn).weights)[0].T for turn in range(case.copies)]
    name, multiply = "cuBLAS float32", torch.mm
    if case.output != FLOAT32:
        name, multiply = "torch._int_mm", torch._int_mm
        if case.rows < _INT_MM_LEAST_ROWS:
            name, x = f"{name}, 32 rows", x[:, :1].repeat(1, 32, 1)
    return name, _seconds_each(lambda i: multiply(x[0], weights[i % case.copies]), case.pace)


def resnet50(images: int, folded: bool) -> tuple[str, float]:
    """As it is defined, or with its batch norms folded into the convolutions."""
    layout, model = torch.channels_last, resnet_torch.network("resnet50").eval()
    model = (fuse(model) if folded else model).cuda().half().to(memory_format=layout)
    x = torch.randn(images, 3, 224, 224).cuda().half().to(memory_format=layout)
    name = "PyTorch float16" + ", folded" * folded
    return name, _seconds_each(lambda _: model(x), cases.Pace(1, 15, 0))


def bandwidth() -> float:
    """Bytes read and written a second by a large copy."""
    source = torch.rand(1 << 27, device="cuda")
    target = torch.empty_like(source)
    seconds = _seconds_each(lambda _: torch.neg(source, out=target), cases.BURSTS)
    return float(2 * source.nbytes / seconds)
