"""Rewrites the table of docs/onnx.md. Run it from the root of the repository."""

from pathlib import Path

from gemmserve.engine.importers import manual
from gemmserve.engine.importers.onnx.operators import OPERATORS

if __name__ == "__main__":
    manual.rewrite(Path("docs/onnx.md"), {name: one.section for name, one in OPERATORS.items()})
