"""Text models on an NVIDIA GPU, beside PyTorch: python -m benchmarks.text.gpu

The models have the real ones' shapes and seeded weights, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyopencl as cl
import torch

from benchmarks.harness import seeded
from gemmserve import Engine
from gemmserve.engine.api.text_model import TextOptions
from gemmserve.engine.runtime.text_job import TextJob
from gemmserve.engine.text.tokens import Tokens
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.opencl.runtime import commands, streams
from gemmserve.kernels.opencl.runtime.binding import Binding
from gemmserve.kernels.opencl.source.records import CHUNK, record_from

# Texts and the tokens of each. The calls of a case take turns.
CASES = {
    "256 × 64": [(256, 64)],
    "32 × 512": [(32, 512)],
    "1 × 16": [(1, 16)],
    "1 × 8 to 32": [(1, tokens) for tokens in range(8, 33, 4)],
}
_COLUMNS = "Ours, ms | With tokenizing | Eager | CUDA graph | Over eager | Over the graph"
_GPU, _SECONDS = "opencl:0", 0.3

Call = Callable[[], Any]


def load_peer(folder: str) -> Any:
    sys.modules["kernels"] = None  # type: ignore[assignment]  # transformers mistakes ours for its own
    from transformers import BertModel

    model: Any = BertModel.from_pretrained(folder, add_pooling_layer=False)
    model.set_attn_implementation("sdpa")
    return model.cuda().half().eval()


def median_seconds(calls: Sequence[Call]) -> float:
    times: list[float] = []
    while len(times) < 9 or sum(times) < _SECONDS:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) / len(calls)


def pytorch_calls(model: Any, tokens: Tokens) -> tuple[Call, Call]:
    """Eager, and replayed as a CUDA graph. No text is padded, so attention needs no mask."""
    ids = torch.from_numpy(tokens.tokens.reshape(len(tokens.lengths), -1)).pin_memory()
    resident, graph = ids.cuda(), torch.cuda.CUDAGraph()

    def embed(ids: torch.Tensor) -> Any:
        # The whole model could make a mask while a graph is captured, which slows attention.
        rows = model.encoder(model.embeddings(input_ids=ids)).last_hidden_state
        return rows.mean(dim=1, dtype=torch.float32)

    embed(resident)
    with torch.cuda.graph(graph):
        vectors = embed(resident)

    def replay() -> Any:
        resident.copy_(ids, non_blocking=True)
        graph.replay()
        return vectors.cpu().numpy()

    return lambda: embed(ids.cuda(non_blocking=True)).cpu().numpy(), replay


def on_tokens(engine: Engine, name: str, tokens: Tokens, device: str = _GPU) -> Array:
    job = TextJob(engine._core.texts.find(name, "embed").plans, tokens, device)
    engine._core.manager.run(job)
    if job.error:
        raise job.error
    return job.outputs[0]


def kernel_seconds(call: Call) -> dict[str, float]:
    """By the device's clock, most first. Products go by their depth and width."""
    events: list[tuple[str, cl.Event]] = []

    def enqueue(binding: Binding) -> Iterator[cl.Event]:
        for place, (_, (launch, _, _)) in enumerate(binding.sizing.parts):
            if (kernel := launch.kernel).startswith(("tiled", "skinny")):
                product = record_from("Product", launch.record)
                kernel = f"product {product.depth * CHUNK} to {product.columns}"
            alone = binding.sizing.commands(place, place + 1)
            events.append((kernel, commands.start(binding._queue, alone)))
        yield from (events[0][1], events[-1][1])

    in_stages = mock.patch.object(streams, "_MAILBOX_BYTES", 0)
    with in_stages, mock.patch.object(Binding, "enqueue", enqueue):
        call()
    seconds: dict[str, float] = {}
    for kernel, event in events:
        seconds[kernel] = seconds.get(kernel, 0) + streams.seconds_between(event, event)
    return dict(Counter(seconds).most_common())


def compare(engine: Engine, name: str, peer: Any, case: str) -> list[float]:
    """Prints a row of the table, and returns our speed over each of PyTorch's two."""
    rng, model = np.random.default_rng(0), engine._core.texts.find(name, "embed")
    batches = [
        [" ".join(words) for words in rng.choice(seeded.WORDS, (texts, tokens - 2))]
        for texts, tokens in CASES[case]
    ]
    inputs = [model._encode(texts, TextOptions(), "texts") for texts in batches]
    ours = [partial(on_tokens, engine, name, tokens) for tokens in inputs]
    eager, replayed = zip(*(pytorch_calls(peer, tokens) for tokens in inputs), strict=True)
    for tokens, call, theirs in zip(inputs, ours, replayed, strict=True):
        got, near = call(), theirs()
        assert got.tobytes() == on_tokens(engine, name, tokens, "cpu").tobytes()
        assert np.linalg.norm(got - near) < 0.1 * np.linalg.norm(near)
    from_text = [partial(engine.embed, name, texts, device=_GPU) for texts in batches]
    times = [median_seconds(calls) for calls in (ours, from_text, eager, replayed)]
    ratios = [seconds / times[0] for seconds in times[2:]]
    cells = [f"{1e3 * t:.2f}" for t in times] + [f"{ratio:.2f}×" for ratio in ratios]
    print("|", " | ".join([name, case, *cells]), "|")
    kernels = kernel_seconds(ours[0])
    shares = (
        f"{kernel} {seconds / sum(kernels.values()):.0%}" for kernel, seconds in kernels.items()
    )
    print(f"    {1e3 * sum(kernels.values()):.2f} ms in kernels:", ", ".join(shares))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="of OpenCL; by default the fastest")
    path = parser.parse_args().path
    ratios: dict[tuple[str, str], list[float]] = {}
    print(torch.cuda.get_device_name(), "and PyTorch", torch.__version__)
    print(f"| Model | Texts × tokens | {_COLUMNS} |")
    with torch.inference_mode(), Engine(opencl_path=path) as engine:
        for name in seeded.BERTS:
            with tempfile.TemporaryDirectory() as folder:
                seeded.write_bert(Path(folder), name)
                engine.models.put(name, folder, precision="int8")
                peer = load_peer(folder)
            ratios |= {(name, case): compare(engine, name, peer, case) for case in CASES}
    for title, is_query in ("Batches", False), ("One query", True):
        chosen = [r for (_, case), r in ratios.items() if (CASES[case][0][0] == 1) == is_query]
        eager, graph = map(statistics.geometric_mean, zip(*chosen, strict=True))
        print(f"{title}, as a geometric mean: {eager:.2f}× eager, {graph:.2f}× the graph")


if __name__ == "__main__":
    main()
