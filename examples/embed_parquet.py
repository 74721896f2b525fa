"""Embeds a column of a Parquet data set on a Ray cluster, with an `Engine` in each worker.

    python -m examples.embed_parquet                 # sample texts, by two workers and by one
    python -m examples.embed_parquet papers/ embedded/ --column abstract --workers 16

The output has the input's columns and `embedding`, in no particular order of rows. A null text gets
a null vector. It needs the extra `ray`, and the cluster that `ray start` or RAY_ADDRESS gives.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import ray

from examples.common import announce
from examples.search_sentences import EMBEDDER, reference_sentences
from gemmserve import Engine, GemmserveError

VECTOR = "embedding"
ROWS_AT_ONCE = 256


class Embedder:
    """One worker. The model comes converted, so it needs neither the hub nor a store."""

    def __init__(self, model: ray.ObjectRef[bytes], options: argparse.Namespace) -> None:
        self.engine = Engine(threads=options.threads, devices="auto" if options.gpu else "cpu")
        self.engine.models.put("embedder", ray.get(model))
        self.column = options.column
        self.has_begun = False

    def __call__(self, table: pa.Table) -> pa.Table:
        if not self.has_begun:
            print("A worker has its first rows")
            self.has_begun = True
        texts = table[self.column].to_pylist()
        present = [text for text in texts if text is not None]
        try:
            rows = iter(self.engine.embed("embedder", present))
        except GemmserveError as error:
            if index := (error.field or "").partition("texts.")[2]:  # which is only the batch's
                error.add_note(f"That text begins {present[int(index)]!r:.80}")
            raise
        column = [None if text is None else next(rows) for text in texts]
        return table.append_column(VECTOR, pa.array(column, pa.list_(pa.float32())))


def convert(options: argparse.Namespace) -> ray.ObjectRef[bytes]:
    """Once, on this machine. Ray copies the result to each node that asks for it."""
    announce(f"Converting {options.model}")
    with Engine(devices="cpu") as engine:
        print("model", engine.models.put("embedder", options.model, truncate=options.truncate))
        return ray.put(engine.models.get("embedder"))


def embed(
    texts: ray.data.Dataset, model: ray.ObjectRef[bytes], workers: int, options: argparse.Namespace
) -> ray.data.Dataset:
    # One large file would otherwise be one worker's job.
    return texts.repartition(target_num_rows_per_block=ROWS_AT_ONCE).map_batches(
        Embedder,
        fn_constructor_args=(model, options),
        batch_format="pyarrow",
        batch_size=ROWS_AT_ONCE,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=options.threads,
        num_gpus=int(options.gpu),
    )


def digest(embedded: ray.data.Dataset, column: str) -> str:
    """Of each text with its vector's bytes. It is a sum, so the order of rows does not matter."""
    total = 0
    for table in embedded.iter_batches(batch_format="pyarrow"):
        for text, vector in zip(table[column].to_pylist(), table[VECTOR], strict=True):
            data = np.asarray(vector.values).tobytes() if vector.is_valid else b""
            total += int.from_bytes(hashlib.sha256(repr(text).encode() + data).digest())
    return f"{total % 2**256:064x}"


def run(source: str, target: str, options: argparse.Namespace) -> None:
    texts = ray.data.read_parquet(source)
    if options.column not in (columns := texts.columns()):
        sys.exit(f"{source} has no column {options.column}; give --column one of {columns}")
    if VECTOR in columns:
        sys.exit(f"{source} already has a column {VECTOR}")
    model = convert(options)

    announce("Embedding")
    embed(texts, model, options.workers, options).write_parquet(target, mode="error")
    if options.compare:
        several = digest(ray.data.read_parquet(target), options.column)
        print(f"{options.workers} workers", several)
        print("1 worker ", one := digest(embed(texts, model, 1, options), options.column))
        if one != several:
            sys.exit("the vectors differ")


def location(text: str) -> str:
    """Every node must find it, and each has a working folder of its own."""
    return text if "://" in text else str(Path(text).expanduser().absolute())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", type=location, help="a file, a folder or a URL")
    parser.add_argument("target", nargs="?", type=location, help="a new folder or URL")
    parser.add_argument("--column", default="text")
    parser.add_argument("--model", default=EMBEDDER, help="a hub id or a folder")
    parser.add_argument("--truncate", action="store_true", help="cut texts over the model's limit")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--compare", action="store_true", help="embed again with one worker")
    options = parser.parse_args()
    if options.source and not options.target:
        parser.error("name a target too")

    ray.init("auto")
    # Ray would wait for ever. Reading and writing need a core that no worker holds.
    if (cores := ray.cluster_resources().get("CPU", 0)) <= options.workers * options.threads:
        sys.exit(f"--workers times --threads must be under the cluster's {cores:.0f} cores")
    if options.compare or not options.source:  # or the first to start might do all of a short job
        ray.data.DataContext.get_current().wait_for_min_actors_s = 600
    if options.source:
        run(options.source, options.target, options)
        return
    with TemporaryDirectory() as folder:
        sample = Path(folder, "texts.parquet")
        texts = [*reference_sentences(), "", None]
        pyarrow.parquet.write_table(pa.table({options.column: texts}), sample)
        options.compare = options.truncate = True
        run(str(sample), f"{folder}/embedded", options)


if __name__ == "__main__":
    try:
        main()
    except (GemmserveError, OSError) as error:
        sys.exit(str(error))
