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
from benchmarks.serving import real_models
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
        # A kill may leave more than the three that are promised, or in a deletion only the latest.
        least = 1 if (self.acknowledged + 1) % 7 == 0 else 4
        for outcome, version in (("old", self.acknowledged), ("new", self.acknowledged + 1)):
            if found == [*range(version, version - version % 7, -1)][: max(len(found), least)]:
                self.acknowledged = version
                return outcome
        raise SystemExit(f"{self.name} keeps {found}, but {self.acknowledged} was acknowledged")


class _RealModel:
    """A text or image model, whose versions take turns."""

    def __init__(self, name: str) -> None:
        self.name, self.acknowledged = name, 0
        self._bundles = [real_models.bundle(name, version) for version in (0, 2)]
        self._answers: dict[int, bytes] = {}

    def change(self, url: str) -> None:
        with Client(url, retries=0) as client, suppress(GemmserveError):
            while True:
                client.models.put(self.name, self._bundles[(self.acknowledged + 1) % 2])
                self.acknowledged += 1

    def inspect(self, client: Client) -> str:
        if not self._answers:
            for version in (1, 0):
                client.models.put(self.name, self._bundles[version])
                self._answers[version] = self._answer(client)
        if (answer := self._answer(client)) not in self._answers.values():
            raise SystemExit(f"{self.name} answers as neither of its versions")
        is_new = answer != self._answers[self.acknowledged % 2]
        self.acknowledged += is_new
        return "new" if is_new else "old"

    def _answer(self, client: Client) -> bytes:
        if self.name == "text":
            return client.embed(self.name, "a cat on a mat").tobytes()
        return client.embed(self.name, images=[real_models.photo(0)]).tobytes()


def kills(count: int = 200, seed: int = 0) -> None:
    """Kills a server at random moments while six clients change its store."""
    rng, outcomes, half_written = random.Random(seed), Counter[str](), 0
    names: list[_Name | _Model | _RealModel] = [_Model("model"), _Name("small", 16)]
    names += map(_RealModel, real_models.NAMES)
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
                time.sleep(0.01 * 400 ** rng.random())  # a real model takes seconds to replace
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
