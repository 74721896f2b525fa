"""Models in the form of the Hugging Face Hub, for texts or for images.

A text model is stored in the format "text", which `read` opens, and any other as a graph.
members.py leads a text model through the other files, and image_members.py an image model. Both
use folder.py, network.py, int8.py and fallback.py.
"""

from pathlib import Path

from gemmserve.engine.importers.hub.convert import read_settings
from gemmserve.engine.importers.hub.image_members import collect_image_model, read_image_settings
from gemmserve.engine.importers.hub.members import collect_text, read
from gemmserve.engine.importers.options import ImportOptions
from gemmserve.kernels.buffers import Array

__all__ = ["check_settings", "collect", "read"]


def check_settings(folder: Path) -> None:
    """Refuses most of what cannot run, and needs no weights."""
    if read_image_settings(folder) is None:
        read_settings(folder)


def collect(path: Path, options: ImportOptions) -> dict[str, Array]:
    if (settings := read_image_settings(path)) is None:
        return collect_text(path, options)
    return collect_image_model(path, settings, options)
