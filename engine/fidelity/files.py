"""Finds the files in a folder, and the tensors in .npy, .npz and .safetensors files."""

from __future__ import annotations

import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.lib.format import open_memmap

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.tensors import safetensors
from gemmserve.kernels.buffers import UINT8, Array

TENSOR_SUFFIXES = (".npy", ".npz", ".safetensors")

# It maps its file anew each time, so the pages that were read do not pile up in memory.
Loader = Callable[[], Array]


def files_in(folder: Path) -> list[Path]:
    """At any depth and by name, without hidden ones."""
    files, seen = [], set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link may lead in a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, files))


def open_tensors(path: Path, stack: ExitStack) -> dict[str, Loader]:
    """By name, until `stack` closes. In a folder, a name is the path of a .npy file within it."""
    if path.is_dir():
        files = (file for file in files_in(path) if file.suffix.lower() == ".npy")
        return {f.relative_to(path).as_posix()[:-4]: partial(_npy, f, f) for f in files}
    with _reading(path):
        match path.suffix.lower():
            case ".npz":
                return _unpacked(path, Path(stack.enter_context(TemporaryDirectory())))
            case ".safetensors":
                data = np.memmap(path, UINT8, "r").data
                entries = safetensors.read_header(data, len(data)).entries
                return {name: partial(_entry, path, one) for name, one in entries.items()}
    return {path.stem: partial(_npy, path, path)}


def _unpacked(path: Path, folder: Path) -> dict[str, Loader]:
    """NumPy would read a member whole, and cannot map one."""
    loaders: dict[str, Loader] = {}
    with zipfile.ZipFile(path) as archive:
        for index, name in enumerate(archive.namelist()):
            with archive.open(name) as member, (file := folder / str(index)).open("wb") as copy:
                shutil.copyfileobj(member, copy)
            loaders[name.removesuffix(".npy")] = partial(_npy, file, f"{name} in {path}")
    return loaders


def _npy(path: Path, label: object) -> Array:
    with _reading(label):
        array: Array = open_memmap(path, "r")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds {array.dtype}; save numbers")
    return np.asarray(array)


def _entry(path: Path, entry: safetensors.Entry) -> Array:
    return entry.view(np.memmap(path, UINT8, "r").data)


@contextmanager
def _reading(label: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, GemmserveError, zipfile.BadZipFile, zlib.error) as error:
        complaint = f"{shorten(str(label), 300)} cannot be read: {shorten(str(error), 300)}"
        raise GemmserveError(complaint, "unreadable") from None
