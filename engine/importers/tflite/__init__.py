"""LiteRT's .tflite files. operators/ declares each operator, and only file.py reads the schema."""

from gemmserve.engine.importers.tflite.model import collect, read

__all__ = ["collect", "read"]
