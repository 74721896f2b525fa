"""The time and memory that a text model's server takes, and how they grow."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time

from benchmarks.harness.server import Server, server
from benchmarks.peers.text.encoder import Encoder
from benchmarks.text import corpus, ours
from benchmarks.text.cases import texts_of
from benchmarks.text.references import MINILM, MODERNBERT, MULTILINGUAL, Model, matching
from gemmserve import Engine


def _memory(served: Server) -> str:
    mapped = served.memory("RssFile")
    return f"{served.memory():.0f} MiB resident, of which {mapped:.0f} are mapped files"


def start(models: str = "") -> None:
    """The import, the time from a server's start to its first answer, and its memory."""
    for model in matching(models, (MINILM, MULTILINGUAL)):
        folder = model.folder
        with tempfile.TemporaryDirectory() as store:
            code = "import gemmserve, sys; gemmserve.Engine(store=sys.argv[1], devices='cpu')"
            code += ".models.put('model', sys.argv[2])"
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", code, store, folder], check=True)
            print(f"{model.name}\n  imported in {time.perf_counter() - began:.1f} s")
            began = time.perf_counter()
            with server(store=store) as served:
                served.client.embed("model", "a cat on a mat")
                print(
                    f"  first answer after {time.perf_counter() - began:.2f} s: {_memory(served)}"
                )
                for case in "passages", "long":
                    served.client.embed("model", texts_of(case, Encoder(folder)), truncate=True)
                print(
                    f"  after batches: {_memory(served)}; {served.memory('VmHWM'):.0f} at the peak"
                )


def _trial(model: Model, texts: list[str]) -> str:
    """On a new server, so that no memory is left from the last."""
    with Engine(store=ours.STORE, devices="cpu") as engine:
        name = ours.stored(engine, model.name, model.folder)
    with server(store=ours.STORE) as served:
        served.client.embed(name, "a cat on a mat")
        before, began = served.reset_peak_memory(), time.perf_counter()
        served.client.embed(name, texts)
        seconds = time.perf_counter() - began
        return f"{seconds:6.2f} s, {served.memory('VmHWM') - before:5.0f} MiB over {before:.0f}"


def growth(texts: int = 1000) -> None:
    """Time and a server's peak memory at ten times the texts."""
    short = [" ".join(one.split()[:10]) for one in corpus.paragraphs()[:100]]
    for count in texts, 10 * texts:
        trial = _trial(MINILM, [short[index % len(short)] for index in range(count)])
        print(f"{MINILM.name}, {count:6} texts: {trial}", flush=True)


def length() -> None:
    """Time and a server's peak memory for one text of up to 8,192 tokens."""
    from tokenizers import Tokenizer

    text = " ".join(corpus.paragraphs())
    offsets = Tokenizer.from_file(str(MODERNBERT.folder / "tokenizer.json")).encode(text).offsets
    for count in 2048, 4096, 8192:
        trial = _trial(MODERNBERT, [text[: offsets[count - 2][1]]])
        print(f"{MODERNBERT.name}, {count} tokens: {trial}", flush=True)
