"""Times ViT-base, from an image's pixels to its logits, beside every installed peer."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.harness import saved
from benchmarks.harness.race import US, Best, race, ratios, take_turn, verdict
from benchmarks.images import references
from benchmarks.images.fidelity import results
from benchmarks.images.references import VIT, Results
from benchmarks.peers import vit
from benchmarks.peers.libraries import chosen_peers, set_up
from gemmserve import Engine
from gemmserve.engine.images.decoding import read_pixels
from gemmserve.engine.images.front import as_input
from gemmserve.engine.importers.download import HubId, download
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import available_isas


def _one_by_one(classify: vit.Classify, images: Array) -> Results:
    rows = [classify(one[None]) for one in images]
    return Results(*map(np.concatenate, zip(*rows, strict=True)))


def _race(
    runs: dict[str, vit.Classify], faithful: list[str], images: Array, rounds: int, threads: int
) -> dict[str, Best]:
    """In seconds an image. Peers take one alone, and all of them as a batch."""

    def turn(name: str, size: int) -> float:
        return take_turn(partial(runs[name], images[:size]), threads) / size

    for run in runs.values():  # A turn may have no time to warm up.
        run(images[:1])
    return race(turn, dict.fromkeys(runs, (1, len(images))) | {US: (1,)}, faithful, rounds)


def speed(
    isa: Annotated[str, Option(help="Caps us, and the peers that allow it.")] = "",
    threads: int = 1,
    peers: Annotated[str, Option(help="Only those that match.")] = "",
    batch: Annotated[int, Option(help="The size that peers try besides 1.")] = 4,
    rounds: Annotated[int, Option(help="Turns for each. With 0, it only prepares.")] = 7,
    figures: Annotated[Path | None, Option("--json", help="Save every figure.")] = None,
) -> None:
    """Times ViT-base beside the peers, and tells which of them are faithful."""
    isa = isa or available_isas()[0]
    wanted = {name: vit.PEERS[name][0] for name in chosen_peers(vit.PEERS, peers, isa)}
    setup = set_up(isa, wanted.values(), threads=threads)
    libraries = setup["libraries"]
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
        faithful = [name for name in close if close[name].faithful]
        best = _race(runs, faithful, images[:batch], rounds, threads)
    records = []
    for name, (seconds, _) in best.items():
        one, ms = close[name], seconds * 1e3
        records.append({"case": name, "ms": ms, "faithful": one.faithful, **one._asdict()})
        remark = "faithful" if one.faithful else "not faithful"
        print(f"{name:<26} {ms:7.1f} ms  {1 - one.worst_loss:.5f}  {remark}")
    print(verdict(*ratios(best, faithful)))
    if figures:
        saved.write(figures, setup, records)
