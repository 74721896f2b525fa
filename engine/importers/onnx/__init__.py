"""ONNX files. operators/ declares each operator, and only this folder imports `onnx`."""

from gemmserve.engine.importers.onnx.external import collect
from gemmserve.engine.importers.onnx.model import read

__all__ = ["collect", "read"]
