"""Times a GPU beside PyTorch and CLBlast, where those are installed, and then over HTTP."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import saved
from benchmarks.harness.server import server
from benchmarks.kernels.gpu import cases, clblast, served
from benchmarks.kernels.gpu.ours import Ours
from benchmarks.peers import resnet
from gemmserve import Client
from gemmserve.kernels import opencl
from gemmserve.kernels.buffers import FLOAT32
from gemmserve.kernels.cpu import processor_name

_ROW = "{:<38} {:>9} {:>8}  {}"


class Job(NamedTuple):
    name: str
    ours: Callable[[], dict[str, Any]]
    peers: list[Callable[[], tuple[str, float]]]
    over_http: Callable[[Client], float] | None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels.gpu", description=__doc__)
    add = parser.add_argument
    add("only", nargs="?", default="", help="a regular expression that picks cases")
    add("--path", choices=opencl.PATHS, help="by default, the fastest that works")
    add("--devices", choices=("auto", "cpu,opencl"), default="auto", help="as for serve")
    add("--folder", type=Path, default=Path("build/models"), help="has or gets resnet50.onnx")
    add("--no-peers", action="store_true")
    add("--no-http", action="store_true")
    add("--json", type=Path, metavar="FILE", help="saves the figures")
    return parser.parse_args()


def jobs(backend: opencl.OpenClBackend, torch: Any, options: argparse.Namespace) -> Iterator[Job]:
    ours = Ours(backend)
    for case in cases.CASES:
        peers: list[Callable[[], tuple[str, float]]] = (
            [partial(torch.product, case)] if torch else []
        )
        has_clblast = clblast.LIBRARY and not options.no_peers
        if isinstance(case, cases.Gemm) and case.output == FLOAT32 and has_clblast:
            peers.append(partial(clblast.product, backend.info.handle, case))
        over_http = partial(served.product, case=case) if case.pace == cases.BURSTS else None
        if re.search(options.only, str(case)):
            yield Job(str(case), partial(ours.product, case), peers, over_http)
    for count in (1, 64):
        if re.search(options.only, name := f"ResNet-50, batch {count}"):
            file = resnet.prepare("resnet50", options.folder)
            images = 4 * cases.random(FLOAT32, (count, 3, 224, 224)).load()
            peers = [partial(torch.resnet50, count, folded) for folded in (False, True) if torch]
            over_http = partial(served.model, file=file, images=images)
            yield Job(name, partial(ours.model, file, images), peers, over_http)


def measure(job: Job) -> dict[str, Any]:
    row = {"case": job.name, **job.ours()}
    row["peers_us"] = {name: seconds * 1e6 for name, seconds in (peer() for peer in job.peers)}
    notes = [f"{us / row['us']:.2f}× {name} ({us:.1f})" for name, us in row["peers_us"].items()]
    notes.append(row.get("kernel") or f"{row['with_transfers_us']:.0f} with transfers")
    speed = row["operations"] / row["us"] / 1e6
    text = "; ".join(notes) if row["right"] else "WRONG"
    print(_ROW.format(job.name, f"{row['us']:.1f}", f"{speed:.1f}", text), flush=True)
    return row


def main() -> None:
    options = parse()
    found = opencl.discover(gpus_only=options.devices == "auto")
    if not found.devices:
        sys.exit(found.problem)
    backend, torch = opencl.OpenClBackend(found.devices[0], options.path), None
    machine: dict[str, Any] = {"gpu": backend.info.name, "driver": backend.info.driver_version}
    machine |= {"path": backend.path, "cpu": processor_name()}
    if not options.no_peers and find_spec("torch") and import_module("torch").cuda.is_available():
        torch = import_module("benchmarks.kernels.gpu.peer")
        machine |= {"torch": torch.VERSION, "copy_gb_s": round(torch.bandwidth() / 1e9)}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))

    print(_ROW.format("case", "µs", "TOP/s", "speed over each peer (its µs); kernel"))
    results = [(job, measure(job)) for job in jobs(backend, torch, options)]
    if not options.no_http:
        print("\nOver HTTP")
        with server(f"--opencl-path={backend.path}", f"--devices={options.devices}") as started:
            client = started.client
            for job, row in results:
                if job.over_http:
                    row["http_us"] = job.over_http(client) * 1e6
                    print(f"{job.name:<38} {row['http_us']:9.0f}", flush=True)
    rows = [row for _, row in results]
    if options.json:
        saved.write(options.json, machine, rows)
    sys.exit(not all(row["right"] for row in rows))


if __name__ == "__main__":
    main()
