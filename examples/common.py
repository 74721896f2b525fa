"""What the examples share. Start a server, then run one with `python -m examples.NAME`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gemmserve import Client, GemmserveError


def command_line(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--device", default="auto", help="auto, cpu, opencl or a device's id")
    return parser


@contextmanager
def connected(url: str) -> Iterator[Client]:
    """Finds out that there is no server before anything is downloaded or trained."""
    try:
        with Client(url) as client:
            client.devices()
            yield client
    except GemmserveError as error:
        sys.exit(str(error))


def announce(step: str) -> None:
    print(f"{step}…", file=sys.stderr)
