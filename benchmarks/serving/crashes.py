"""Uploads that are cut short by `kill -9`, or by a full disk."""

from __future__ import annotations

import itertools
import random
import resource
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness.server import server
from benchmarks.serving.raw_http import MIB
from gemmserve import Client, GemmserveError

_SCALING = """<ir_version: 9, opset_import: ["": 17]>
g (float[1] x) => (float[1] y) <float[1] w = {%d}> { y = Mul(x, w) }"""


@dataclass
class _Name:
    """A group that is replaced over and over. Every seventh version is its deletion."""

    name: str
    size: int
    acknowledged: int = 0

    def change(self, url: str) -> None:
        with Client(url, retries=0) as client, suppress(GemmserveError):
            while True:
                if (version := self.acknowledged + 1) % 7:
                    data = np.full(self.size, version, np.int32)
                    client.weights.put(self.name, {"first": data, "second": data})
                else:
                    client.weights.delete(self.name)
                self.acknowledged = version

    def inspect(self, client: Client) -> str:
        found = None
        if self.name in client.weights.list():
            group = client.weights.get(self.name)
            assert isinstance(group, dict)
            [found] = {int(n) for one in group.values() for n in (one.data.min(), one.data.max())}
        for outcome, version in (("old", self.acknowledged), ("new", self.acknowledged + 1)):
            if found == (version if version % 7 else None):
                self.acknowledged = version
                return outcome
        raise SystemExit(f"{self.name} holds {found}, but {self.acknowledged} was acknowledged")


@dataclass
class _Model:
    """A model that multiplies by its version, with its history. Every seventh is a deletion too."""

    name: str
    acknowledged: int = 0

    def change(self, url: str) -> None:
        from onnx.parser import parse_model

        with Client(url, retries=0) as client, suppress(GemmserveError):
            while True:
                if (version := self.acknowledged + 1) % 7:
                    client.models.put(
                        self.name, parse_model(_SCALING % version).SerializeToString()
                    )
                else:
                    client.models.delete(self.name)
                self.acknowledged = version

    def inspect(self, client: Client) -> str:
        kept = client.models.history(self.name) if self.name in client.models.list() else []
        found = [client.infer(f"{self.name}@{k.digest}", {"x": [1]})["y"].data[0] for k in kept]
        for outcome, version in (("old", self.acknowledged), ("new", self.acknowledged + 1)):
            # A kill may leave more than the three that are promised.
            if found == [*range(version, version - version % 7, -1)][: max(len(found), 4)]:
                self.acknowledged = version
                return outcome
        raise SystemExit(f"{self.name} keeps {found}, but {self.acknowledged} was acknowledged")


def kills(count: int = 200, seed: int = 0) -> None:
    """Kills a server at random moments while four clients change its store."""
    rng, outcomes, half_written = random.Random(seed), Counter[str](), 0
    names: list[_Name | _Model] = [_Model("model"), _Name("small", 16)]
    names += [_Name("medium", 100_000), _Name("spooled", 1_000_000)]
    with TemporaryDirectory() as folder:
        store = Path(folder)
        for number in range(count + 1):
            with server("--threads=1", store=store) as served:
                found = [name.inspect(served.client) for name in names]
                outcomes.update(found if number else [])
                if any(path.stat().st_size for path in store.glob("incoming/*")):
                    raise SystemExit("a half-written file was not swept away")
                if number == count:
                    break
                writers = [threading.Thread(target=n.change, args=[served.url]) for n in names]
                for writer in writers:
                    writer.start()
                time.sleep(rng.uniform(0.01, 0.25))
            for writer in writers:  # leaving the block above sent SIGKILL
                writer.join()
            half_written += sum(path.stat().st_size > 0 for path in store.glob("incoming/*"))
    print(
        f"{count} kills, {sum(name.acknowledged for name in names)} changes: none lost or torn. "
        f"Of the changes under way, {outcomes['new']} were whole and {outcomes['old']} absent; "
        f"{half_written} half-written files were swept away."
    )


def full_disk(
    disk: Annotated[Path | None, typer.Argument(help="On a file system of 64 MiB or so.")] = None,
) -> None:
    """Fills a small disk, or without one limits the size of files."""
    with TemporaryDirectory(dir=disk) as store, server("--threads=1", store=store) as served:
        weights = served.client.weights

        def fits(name: str, size: int) -> bool:
            try:
                return bool(weights.put(name, np.full(size, 7, np.int8)))
            except GemmserveError as error:
                if error.code != "store_full":
                    raise
                return False

        weights.put("kept", [[2]])
        if disk is None:
            resource.prlimit(served.pid, resource.RLIMIT_FSIZE, (MIB + 4096,) * 2)
        fillers = list(itertools.takewhile(lambda n: fits(f"f{n}", MIB), range(256 if disk else 1)))
        assert not any(fits("kept", size * MIB) for size in (2, 16)), "the disk is not full"
        assert served.client.gemm([[1]], "kept").data == 2
        assert not list(Path(store).glob("incoming/*"))
        for number in fillers:
            weights.delete(f"f{number}")
        assert fits("kept", 16 * MIB if disk else MIB)
    print(f"Full after {len(fillers)} MiB: 507, the old contents served, and room after deleting.")
