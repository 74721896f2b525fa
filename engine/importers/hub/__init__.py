"""Text models in the form of the Hugging Face Hub, from a folder or by their id."""

from gemmserve.engine.importers.hub.members import collect, read

__all__ = ["collect", "read"]
