"""Times ViT-base, from an image's pixels to its logits, beside every installed peer."""

from __future__ import annotations

import math
import os
import re
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.harness import saved
from benchmarks.images import references
from benchmarks.images.fidelity import results
from benchmarks.images.references import VIT, Closeness, Results
from benchmarks.peers import caps, vit
from benchmarks.peers.libraries import installed_libraries
from gemmserve import Engine
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.front import as_input
from gemmserve.engine.importers.download import HubId, download
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import available_isas, processor_name

US = "gemmserve"
_HOPELESS = 1.5  # times the best peer of its own fidelity. Such a form is not timed again


def _one_by_one(classify: vit.Classify, images: Array) -> Results:
    rows = [classify(one[None]) for one in images]
    return Results(*map(np.concatenate, zip(*rows, strict=True)))


def _fastest(best: dict[str, float], close: dict[str, Closeness], faithful: bool) -> float:
    peers = (name for name in best if name != US and (close[name].faithful or not faithful))
    return min((best[name] for name in peers), default=math.nan)


def _race(
    runs: dict[str, vit.Classify], close: dict[str, Closeness], images: Array, rounds: int
) -> dict[str, float]:
    """Each one's best seconds an image. Peers that stay in the race try a batch in one round."""
    best, racing = dict.fromkeys(runs, math.inf), list(runs)
    for turn in range(rounds):
        for name in racing:
            count = len(images) if turn == 3 and name != US else 1
            start = time.perf_counter()
            runs[name](images[:count])
            best[name] = min(best[name], (time.perf_counter() - start) / count)
        if turn >= 2:  # the first was to warm up, and one more could be unlucky
            limits = {
                name: _HOPELESS * _fastest(best, close, close[name].faithful) for name in best
            }
            racing = [name for name in racing if name == US or not best[name] > limits[name]]
    return best


def speed(
    isa: Annotated[str, Option(help="Caps us, and the peers that allow it.")] = "",
    threads: int = 1,
    peers: Annotated[str, Option(help="Only those that match.")] = "",
    batch: Annotated[int, Option(help="The size that peers try besides 1.")] = 4,
    rounds: Annotated[int, Option(help="Turns for each. With 0, it only prepares.")] = 20,
    figures: Annotated[Path | None, Option("--json", help="Save every figure.")] = None,
) -> None:
    """Times ViT-base beside the peers, and tells which of them are faithful."""
    isa = isa or available_isas()[0]
    capped = isa != available_isas()[0]
    os.environ.update(caps.environment(isa) if capped else {})
    has_bfloat16 = not capped and "bf16" in Path("/proc/cpuinfo").read_text()
    wanted = {
        name: library
        for name, (library, _) in vit.PEERS.items()
        if re.search(peers, name) and (has_bfloat16 or "bfloat16" not in name)
    }
    libraries = installed_libraries(dict.fromkeys(wanted.values()))
    uncapped = sorted({*caps.impose(isa)} & {*libraries}) if capped else []
    with Engine(store=references.STORE, devices="cpu", cpu_isa=isa, threads=threads) as engine:
        ours, exact = references.stored(engine, VIT, "auto"), references.reference(VIT)
        card = engine.models.describe(ours).image
        assert card
        pixels = np.stack([read_pixels(path, card.preprocessing) for path in references.photos()])
        images, folder = as_input(pixels, card), download(HubId(VIT, card.revision), lambda _: None)
        # A peer that calibrates does so on the very photos that judge it.
        setting = vit.Setting(folder, references.FOLDER / VIT.partition("/")[2], threads, images)

        def run(given: Array) -> tuple[Array, Array]:
            [logits] = engine.infer(ours, {"pixels": pixels[: len(given)]}).values()
            return logits.data, logits.data

        runs: dict[str, vit.Classify] = {US: run}
        found = {US: references.remembered(VIT, ours, partial(results, engine, ours))}
        for name in (one for one in wanted if wanted[one] in libraries):
            runs[name] = vit.build(name, setting)
            # An int8 peer's sums may saturate on one instruction set and not on another.
            maker = "-".join([name, libraries[wanted[name]], *[isa] * ("float" not in name)])
            found[name] = references.remembered(
                VIT, maker, partial(_one_by_one, runs[name], images)
            )
        close = {name: references.closeness(one, exact) for name, one in found.items()}
        best = _race(runs, close, images[:batch], rounds)
    records = [
        {"case": name, "ms": best[name] * 1e3, "faithful": close[name].faithful}
        | close[name]._asdict()
        for name in sorted(best, key=best.__getitem__)
    ]
    for name in sorted(best, key=best.__getitem__):
        verdict = "faithful" if close[name].faithful else "not faithful"
        print(f"{name:<26} {best[name] * 1e3:7.1f} ms  {1 - close[name].worst_loss:.5f}  {verdict}")
    faithful, every = (_fastest(best, close, only) / best[US] for only in (True, False))
    print(f"{faithful:.2f}× the fastest faithful peer, {every:.2f}× the fastest of any fidelity")
    if figures:
        setup = {"processor": processor_name(), "isa": isa, "threads": threads}
        saved.write(figures, setup | {"libraries": libraries, "uncapped": uncapped}, records)
