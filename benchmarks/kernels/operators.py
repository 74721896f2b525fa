"""Times the other operators through `Engine`, on one thread, and checks their answers.

Those bound by memory are set against memcpy, in bytes read plus bytes written a second, with 64 MiB
on their larger side. Scoring is set against NumPy in float32, and `qlstm` against LiteRT.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import saved
from benchmarks.harness.timing import time_interleaved
from benchmarks.peers.libraries import restart_with
from examples.random_lstm import Variant, random_lstm
from gemmserve import Engine, Tensor
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import processor_name
from gemmserve.kernels.reference import fixed_point

_SIZE = 64 << 20
_ROWS = 4096
_SAMPLE = slice(None, None, 273)  # rows that are checked, the first and the last among them
_LINE = "{:<44} {:>9} {:>7}  {:<7} {:>9} {:>6} {:>7} {}"


@dataclass(frozen=True)
class Race:
    ours: Callable[[], object]
    peer_name: str
    peer: Callable[[], object]
    target: float
    right: bool
    moved: int | None = None  # bytes that we read and write, where the peer is memcpy


Case = Callable[[Engine], Race]


def _random(dtype: str, nbytes: int) -> Array:
    """[rows, columns]; 32-bit values span about ±32768."""
    raw = np.random.default_rng(nbytes).integers(0, 2**64, nbytes // 8, np.uint64)
    wide = np.dtype(dtype).itemsize == 4
    values = (raw.view(np.int32) >> 16).astype(dtype) if wide else raw.view(dtype)
    return values.reshape(_ROWS, -1)


def _against_memcpy(run: Callable[[], Tensor], nbytes: int, right: Callable[[Array], bool]) -> Race:
    source, result = np.ones(_SIZE, np.uint8), run().data
    copy = partial(np.copyto, np.ones_like(source), source)
    return Race(run, "memcpy", copy, 0.5, right(result), nbytes + result.nbytes)


def concat(engine: Engine, dtype: str, width: int, scales: tuple[float | None, ...]) -> Race:
    halves = _random(dtype, _SIZE).reshape(2, -1, width)
    inputs = [Tensor(half, scale) for half, scale in zip(halves, scales, strict=True)]
    function = engine.configure("concat", inputs=[part.info for part in inputs], axis=1)
    expected = [half[_SAMPLE] for half in halves]
    if scales[0] != scales[1]:
        reals = expected[1] * np.float32(scales[1]) / np.float32(scales[0])
        expected[1] = np.clip(fixed_point.nearest(reals, ties_away=True), 0, 255)
    run = partial(function.run, inputs=list(halves))
    return _against_memcpy(run, _SIZE, lambda y: np.array_equal(y[_SAMPLE], np.hstack(expected)))


def reduce(engine: Engine, dtype: str, width: int, axis: int) -> Race:
    x = _random(dtype, _SIZE).reshape(-1, width)
    run = partial(engine.configure("reduce", input=Tensor(x).info, axis=axis).run, input=x)
    return _against_memcpy(run, _SIZE, lambda y: np.array_equal(y, x.sum(axis, np.int32)))


def requantize(engine: Engine, source: str, dtype: str, per_channel: bool = False) -> Race:
    sizes = np.dtype(source).itemsize, np.dtype(dtype).itemsize
    x = _random(source, _SIZE * sizes[0] // max(sizes))
    rng, output_scale = np.random.default_rng(0), np.float32(270 if sizes[0] == 4 else 1.3)
    scale = rng.uniform(0.8, 1, x.shape[1] if per_channel else 1).astype(np.float32)
    bias = rng.integers(-999, 999, x.shape[1], np.int32) if per_channel else None
    function = engine.configure(
        "requantize",
        input=(Tensor(x) if source == "float32" else Tensor(x, scale, axis=1)).info,
        bias=bias,
        output={"dtype": dtype} | ({} if dtype == "float32" else {"scale": output_scale}),
    )
    sample = x[_SAMPLE] if bias is None else x[_SAMPLE] + bias
    if dtype == "float32":
        expected = sample.astype(np.float32) * scale
    elif source == "float32":
        expected = np.clip(fixed_point.nearest(sample / output_scale), -128, 127)
    else:
        by = fixed_point.derive_rescale("double_f32", scale, 1, output_scale)
        expected = np.clip(fixed_point.rescale(sample, by), -128, 127)
    run = partial(function.run, input=x)
    return _against_memcpy(run, x.nbytes, lambda y: np.array_equal(y[_SAMPLE], expected))


def top_k(engine: Engine, rows: int = 1_000_000, depth: int = 384, k: int = 10) -> Race:
    """The floats are just the int8 values, so both must find the same rows."""
    rng = np.random.default_rng(0)
    stored = np.empty((rows, depth), np.int8)
    for block in np.array_split(stored, 100):  # bell-shaped, as embeddings are
        quarters = np.frombuffer(rng.bytes(block.size * 2), np.int8).reshape(2, *block.shape) >> 2
        block[...] = quarters[0] + quarters[1]
    scales = rng.uniform(0.9, 1.1, rows).astype(np.float32)
    engine.weights.put("rows", Tensor(stored, scales, axis=0))
    floats = stored * scales[:, None]
    query = floats[:1] * np.float32(127) / np.abs(floats[0]).max()
    query = query.round()
    function = engine.configure("gemm", a=Tensor(query).info, b="rows", transpose_b=True, top_k=k)
    engine.weights.delete("rows")

    def with_numpy() -> Array:
        scores = floats @ query[0]
        best = np.argpartition(scores, -k)[-k:]
        return best[np.argsort(-scores[best])]

    run = partial(function.run, a=query)
    right = np.array_equal(run()["indices"].data[0], with_numpy())
    return Race(run, "NumPy", with_numpy, 3.0, right)


def qlstm(engine: Engine, variant: Variant, batch: int) -> Race:
    from benchmarks.peers.litert_lstm import LiteRtLstm

    fields = random_lstm(variant, steps=100, batch=batch, features=512, cells=512, outputs=512)
    inputs = {name: fields[name] for name in ("input", "output_state_in", "cell_state_in")}
    described: dict[str, Any] = {name: tensor.info for name, tensor in inputs.items()}
    function = engine.configure("qlstm", **fields | described)
    run = partial(function.run, **{name: tensor.data for name, tensor in inputs.items()})
    peer, results = LiteRtLstm(fields), run()
    peer.run()
    right = all(np.array_equal(results[name].data, data) for name, data in peer.results().items())
    return Race(run, "LiteRT", peer.run, 1.5, right)


def cases() -> Iterator[tuple[str, Case]]:
    for dtype, width, scales in (
        ("float32", 64, (None, None)),
        ("uint8", 64, (0.1, 0.1)),
        ("uint8", 64, (0.1, 0.07)),
        ("uint8", 1 << 16, (0.1, 0.1)),
        ("uint8", 1 << 16, (0.1, 0.07)),
    ):
        name = f"concat {dtype}, 2 × {width} wide{', requantizing' * (scales[0] != scales[1])}"
        yield name, partial(concat, dtype=dtype, width=width, scales=scales)
    for dtype, width in (("uint8", 8192), ("int8", 256)):
        for axis in (0, 1):
            name = f"reduce {dtype}, {width} wide, axis {axis}"
            yield name, partial(reduce, dtype=dtype, width=width, axis=axis)
    for source, dtype, per_channel in (
        ("float32", "int8", False),
        ("int8", "float32", False),
        ("int8", "int8", False),
        ("int32", "int8", False),
        ("int32", "int8", True),
    ):
        name = f"requantize {source} to {dtype}{', per channel, bias' * per_channel}"
        yield name, partial(requantize, source=source, dtype=dtype, per_channel=per_channel)
    yield "top_k 10 of 1,000,000 × 384", top_k
    if not find_spec("ai_edge_litert"):
        print("ai-edge-litert is not installed, so qlstm takes no part.")
        return
    for variant in (Variant(), Variant(projection=True, layer_norm=True)):
        for batch in (1, 16):
            yield f"qlstm {variant}, {batch}", partial(qlstm, variant=variant, batch=batch)


def measure(name: str, race: Race, rounds: int) -> dict[str, Any]:
    seconds = time_interleaved({"ours": race.ours, "peer": race.peer}, rounds, threads=1)
    ours, peer = seconds["ours"], seconds["peer"]
    ratio = peer / ours * (race.moved / (2 * _SIZE) if race.moved else 1)
    rate = f"{race.moved / ours / 1e9:.1f}" if race.moved else ""
    verdict = "WRONG" if not race.right else "miss" * (ratio < race.target)
    figures = f"{ours * 1e3:.2f}", rate, race.peer_name, f"{peer * 1e3:.2f}", f"{ratio:.2f}"
    print(_LINE.format(name, *figures, race.target, verdict), flush=True)
    verdicts = {"ratio": ratio, "target": race.target, "right": race.right}
    return {"case": name, "ms": ours * 1e3, "peer": race.peer_name, **verdicts}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels.operators", description=__doc__
    )
    parser.add_argument("cases", nargs="*", help="only the cases that match a pattern")
    parser.add_argument("--isa", help="an instruction set to use in place of the best")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    options = parser.parse_args()
    restart_with({"OPENBLAS_NUM_THREADS": "1"})

    print(f"processor: {processor_name()}; isa: {options.isa or 'the best'}")
    print(_LINE.format("", "ms", "GB/s", "peer", "ms", "ratio", "target", ""))
    with Engine(threads=1, devices="cpu", cpu_isa=options.isa) as engine:
        picked = (pair for pair in cases() if re.search("|".join(options.cases), pair[0]))
        rows = [measure(name, case(engine), options.rounds) for name, case in picked]
    if options.json:
        saved.write(options.json, {"processor": processor_name(), "isa": options.isa}, rows)
    if not all(row["right"] for row in rows):
        sys.exit("gemmserve gave a wrong answer.")


if __name__ == "__main__":
    main()
