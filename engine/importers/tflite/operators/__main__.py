"""Rewrites the table of docs/tflite.md. Run it from the root of the repository."""

from pathlib import Path

from gemmserve.engine.importers import manual
from gemmserve.engine.importers.tflite.operators import SECTIONS

if __name__ == "__main__":
    manual.rewrite(Path("docs/tflite.md"), SECTIONS)
