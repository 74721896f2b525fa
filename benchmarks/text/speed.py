"""Times embedding, tokenizing included, beside every installed peer in one process."""

from __future__ import annotations

import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from benchmarks.harness import saved
from benchmarks.harness.race import US, Best, race, ratios, take_turn, verdict
from benchmarks.peers.libraries import chosen_peers, set_up
from benchmarks.peers.text import PEERS, Embed
from benchmarks.peers.text.encoder import Encoder
from benchmarks.text import corpus, fidelity, ours, seeded
from benchmarks.text.cases import CASES, count_tokens, texts_of
from benchmarks.text.references import FOLDER, MINILM, MPNET, Model, matching
from gemmserve import Engine
from gemmserve.engine.text.card import Fidelity
from gemmserve.kernels.cpu import available_isas


@dataclass(frozen=True)
class Contender:
    embed: Embed
    fidelity: Fidelity | None  # unknown only with seeded weights, and then it counts as faithful
    changes: bool  # whether a text's bytes depend on its batch

    @property
    def faithful(self) -> bool:
        return self.fidelity is None or fidelity.is_faithful(self.fidelity)


@dataclass(frozen=True)
class Run:
    engine: Engine
    isa: str
    threads: int
    peers: dict[str, str]  # with the versions of their libraries
    outlines: Path | None  # of seeded models


def _changes_with_batch(embed: Embed) -> bool:
    texts = [text[: 30 + 20 * index] for index, text in enumerate(corpus.paragraphs()[:4])]
    alone = np.concatenate([embed([text], 1) for text in texts])
    return alone.tobytes() != embed(texts, len(texts)).tobytes()


def _contenders(run: Run, model: Model, folder: Path, name: str) -> dict[str, Contender]:
    family = Encoder(folder).config["model_type"]
    converted = folder.parent if run.outlines else FOLDER / model.name
    embeds: dict[str, Embed] = {US: lambda texts, _: run.engine.embed(name, texts)}
    for peer in (one for one in run.peers if family in PEERS[one].families):
        try:
            embed = PEERS[peer].build(folder, converted, run.threads)
            embed(["a cat on a mat"], 1)
        except Exception as error:  # one peer's fault should not cost the whole table
            print(f"{peer} cannot run {model.name}: {' '.join(repr(error).split())[-300:]}")
        else:
            embeds[peer] = embed

    def measured(contender: str) -> Fidelity | None:
        if run.outlines:
            return seeded.noted_fidelity(model, run.outlines).get(contender)
        # An int8 peer's sums may saturate on one instruction set and not on another.
        maker = [contender, run.peers.get(contender, name), *[run.isa] * ("int8" in contender)]
        results = model.results("-".join(maker), lambda: embeds[contender](model.texts, 1))
        return fidelity.measure(model, results)

    return {
        contender: Contender(embed, measured(contender), _changes_with_batch(embed))
        for contender, embed in embeds.items()
    }


def _race(
    contenders: dict[str, Contender],
    texts: list[str],
    batches: list[int],
    rounds: int,
    threads: int,
) -> dict[str, Best]:
    def turn(name: str, size: int) -> float:
        return take_turn(partial(contenders[name].embed, texts, size), threads)

    sizes = dict.fromkeys(contenders, sorted({min(size, len(texts)) for size in batches}))
    return race(turn, sizes | {US: [len(texts)]}, _faithful(contenders), rounds)


def _faithful(contenders: dict[str, Contender]) -> list[str]:
    return [name for name, one in contenders.items() if one.faithful]


def _record(best: dict[str, Best], contenders: dict[str, Contender], tokens: int) -> dict[str, Any]:
    def figures(name: str) -> dict[str, Any]:
        one = contenders[name]
        found = one.fidelity or Fidelity()
        return {
            "us": best[name].seconds / tokens * 1e6,
            "batch": best[name].batch,
            "mean_loss": found.mean_cosine and 1 - found.mean_cosine,  # for more digits
            "worst_loss": found.worst_cosine and 1 - found.worst_cosine,
            "faithful": one.faithful,
            "changes": one.changes,
        }

    over_faithful, over_any = ratios(best, _faithful(contenders))
    return {
        "tokens": tokens,
        "over_faithful": over_faithful,
        "over_any": over_any,
        "contenders": {name: figures(name) for name in best},
    }


def _lines(record: dict[str, Any]) -> Iterator[str]:
    row = "  {:<26} {:>10} {:>6} {:>9} {:>9}  {:<9} {}"
    yield f"\n{record['case']}, {record['tokens']} tokens"
    yield row.format("", "µs a token", "batch", "cosine", "worst", "faithful", "bytes")
    for name, one in record["contenders"].items():
        losses = one["mean_loss"], one["worst_loss"]
        cosines = ("" if loss is None else f"{1 - loss:.6f}" for loss in losses)
        verdicts = "yes" if one["faithful"] else "no", "change" if one["changes"] else "stay"
        yield row.format(name, f"{one['us']:.1f}", one["batch"], *cosines, *verdicts)
    yield "  " + _ratios([record])
    if "shares" in record:
        yield "  " + ", ".join(f"{kind} {share:.1%}" for kind, share in record["shares"].items())
    if record.get("of_peak"):
        yield f"  The products reach {record['of_peak']:.0%} of the machine's peak."


def _ratios(records: list[dict[str, Any]]) -> str:
    keys = "over_faithful", "over_any"
    return verdict(*(statistics.geometric_mean(one[key] for one in records) for key in keys))


def _set_up(isa: str, threads: int, pattern: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Gives the peers that take part, with their libraries' versions, and describes the run."""
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    wanted = {name: PEERS[name].library for name in chosen_peers(PEERS, pattern, isa)}
    setup = set_up(isa, wanted.values(), threads=threads)
    found = setup["libraries"]
    return {name: found[library] for name, library in wanted.items() if library in found}, setup


def speed(
    isa: Annotated[str, Option(help="Caps us, and the peers that allow it.")] = "",
    threads: int = 1,
    models: Annotated[str, Option(help="Only those that match.")] = "",
    cases: Annotated[str, Option(help=f"Only those that match, of {', '.join(CASES)}.")] = "",
    peers: Annotated[str, Option(help="Only those that match.")] = "",
    batches: Annotated[str, Option(help="The sizes that peers try, with commas.")] = "1,4,32",
    rounds: Annotated[int, Option(help="Turns for each. With 0, it only prepares.")] = 3,
    profile: Annotated[bool, Option("--profile", help="Show where our time goes.")] = False,
    figures: Annotated[Path | None, Option("--json", help="Save every figure.")] = None,
    outline: Annotated[Path | None, Option(help="Write a folder for --seeded.")] = None,
    outlines: Annotated[Path | None, Option("--seeded", help="Time random weights.")] = None,
) -> None:
    """Times embedding beside the peers, and tells which of them are faithful."""
    isa = isa or available_isas()[0]
    versions, setup = _set_up(isa, threads, peers)
    sizes, records = [int(size) for size in batches.split(",")], []
    for model in matching(models, (MINILM, MPNET)):
        folder = seeded.seeded_folder(model, outlines) if outlines else model.folder
        encoder = Encoder(folder)
        with Engine(store=ours.STORE, devices="cpu", cpu_isa=isa, threads=threads) as engine:
            title = "seeded-" * bool(outlines) + model.name
            name = ours.stored(engine, title, folder, "int8" if outlines else "auto")
            contenders = _contenders(
                Run(engine, isa, threads, versions, outlines), model, folder, name
            )
            if outline:
                found = {who: one.fidelity for who, one in contenders.items() if one.fidelity}
                seeded.write_outline(model, outline, found)
            for case in (one for one in CASES if rounds and re.search(cases, one)):
                texts = texts_of(case, encoder)
                best = _race(contenders, texts, sizes, rounds, threads)
                tokens = count_tokens(texts, encoder)
                record = {"case": f"{model.name}, {case}", **_record(best, contenders, tokens)}
                if profile:
                    shares = ours.profile(engine, name, partial(engine.embed, name, texts))
                    share = sum(one for kind, one in shares.items() if kind.startswith("Gemm"))
                    seconds = share * best[US].seconds / tokens
                    of_peak = ours.share_of_peak(encoder.config, seconds, isa, threads)
                    record |= {"shares": shares, "of_peak": of_peak}
                print(*_lines(record), sep="\n", flush=True)
                records.append(record)
                if figures:
                    saved.write(figures, setup | {"seeded": bool(outlines)}, records)
    if records:
        print(f"\nGeometric mean: {_ratios(records)}")
