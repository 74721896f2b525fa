"""Turns images, arrays and their files into a model's inputs, which are read one at a time."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.fidelity.files import TENSOR_SUFFIXES, Loader, files_in, open_tensors
from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec
from gemmserve.engine.graph.refusals import quoted
from gemmserve.engine.images.card import ImageCard
from gemmserve.engine.images.decoding import (
    ImageSource,
    PillowImage,
    file_bytes,
    is_image_file,
    is_open_file,
    read_pixels,
)
from gemmserve.engine.images.front import pixels_name
from gemmserve.engine.tensors.arrays import as_array
from gemmserve.engine.tensors.dtypes import EDGE_TYPES, convert
from gemmserve.kernels.buffers import FLOAT32, UINT8, Array

_Source: TypeAlias = "ImageSource | Mapping[str, Array]"
# A folder, a file, an array, an array for each input, an image, or any number of these.
Samples: TypeAlias = "_Source | Iterable[_Source]"

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")

log = logging.getLogger("gemmserve")


@dataclass(frozen=True, slots=True)
class Sample:
    """The inputs of one run."""

    label: str
    load: Callable[[], dict[str, Array]]
    is_pixels: bool = False  # its one input is what a model with preprocessing takes


@dataclass(frozen=True)
class SampleReader:
    graph: Graph
    card: ImageCard | None
    stack: ExitStack  # samples can be loaded until it closes
    rows_apart: bool = True  # where the first axis is dynamic, each of its rows is a sample

    def read(self, source: Samples, label: str = "the array") -> Iterator[Sample]:
        if isinstance(source, str | os.PathLike):
            yield from self._path(Path(source).expanduser())
        elif is_open_file(source):  # it is loaded several times, and may be closed by then
            yield self._image(file_bytes(source, label), label)
        elif isinstance(source, Mapping):
            loaders = {name: partial(as_array, array, name) for name, array in source.items()}
            yield from self._arrays(loaders, label)
        elif hasattr(source, "__array__") and not self._is_picture(source):
            yield from self._arrays({"": partial(as_array, source)}, label)
        elif isinstance(source, Iterable) and not self._is_picture(source):
            for index, item in enumerate(source):
                yield from self.read(item, f"item {index}")  # type: ignore[arg-type]
        elif self._is_picture(source):
            yield self._image(source, label)  # type: ignore[arg-type]
        else:
            raise GemmserveError(f"{label} must be a folder, a file, an array or an image")

    def _is_picture(self, source: object) -> bool:
        if isinstance(source, np.ndarray):
            return bool(self.card) and source.dtype == UINT8 and source.ndim < 4
        return isinstance(source, bytes | bytearray | memoryview | PillowImage)

    def _path(self, path: Path) -> Iterator[Sample]:
        shown = shorten(str(path), 300)
        if not path.exists():
            raise GemmserveError(f"there is no file or folder {shown}", "unreadable")
        files = files_in(path) if path.is_dir() else [path]
        images = list(filter(_is_image, files))
        tensors = [file for file in files if file.suffix.lower() in TENSOR_SUFFIXES]
        if not (used := images if images and (self.card or not tensors) else tensors):
            kinds = "JPEG, PNG or WebP images, or arrays in .npy, .npz or .safetensors files"
            raise GemmserveError(f"{shown} holds no inputs; give {kinds}", "unreadable")
        if others := sorted(set(files).difference(used)):
            names = ", ".join(shorten(file.name) for file in others[:3]) + ", …" * (len(others) > 3)
            log.warning("Left out other files in %s: %s", shown, names)
        for file in used:
            label = shorten(str(file), 300)
            if used is images:
                yield self._image(file, label)
            else:
                yield from self._arrays(open_tensors(file, self.stack), label)

    def _image(self, image: ImageSource, label: str) -> Sample:
        if not (card := self.card):
            cure = "push it with --mean and --std, or give arrays"
            raise GemmserveError(f"the model has no preprocessing for {label}; {cure}")
        if sum(not spec.optional for spec in self.graph.inputs.values()) > 1:
            raise GemmserveError("the model has several inputs; give them in a .npz file")
        [(name, spec)] = self._pixels().items()

        def load() -> dict[str, Array]:
            pixels = read_pixels(image, card.preprocessing, label)
            return {name: np.stack([pixels] * abs(spec.shape[0]))}  # to fill a fixed batch

        return Sample(label, load, is_pixels=True)

    def _pixels(self) -> dict[str, TensorSpec]:
        assert self.card
        batch = self.graph.inputs[self.card.input].shape[0]
        return {pixels_name(self.graph): TensorSpec(UINT8, (batch, *self.card.preprocessing.shape))}

    def _arrays(self, loaders: Mapping[str, Loader], label: str) -> Iterator[Sample]:
        specs = {n: one for n, one in self.graph.inputs.items() if n in loaders or not one.optional}
        is_pixels = False
        if len(loaders) == len(specs) == 1:
            [loader], [own] = loaders.values(), specs.values()
            if is_pixels := bool(self.card and loader().dtype == UINT8 != own.dtype):
                specs = self._pixels()
            loaders = dict.fromkeys(specs, loader)
        if missing := [name for name in specs if name not in loaders]:
            cure = "give an array for each input by its name, as in a .npz file"
            raise GemmserveError(f"{label} lacks the model's input {quoted(missing[0])}; {cure}")
        parts = {name: self._parts(loaders[name](), specs[name], name, label) for name in specs}
        if len(counts := {len(starts) for starts, _ in parts.values()}) > 1:
            found = " and ".join(map(str, sorted(counts)))
            raise GemmserveError(f"{label} has {found} samples; give as many for each input")

        def load(index: int) -> dict[str, Array]:
            arrays = {}
            for name, (starts, shape) in parts.items():
                rows = np.atleast_1d(loaders[name]())[starts[index] : starts[index] + starts.step]
                arrays[name] = _typed(np.array(rows).reshape(shape), specs[name], label)
            return arrays

        for index in range(count := counts.pop()):
            where = f"sample {index} of {label}" if count > 1 else label
            yield Sample(where, partial(load, index), is_pixels)

    def _parts(
        self, array: Array, spec: TensorSpec, name: str, label: str
    ) -> tuple[range, tuple[int, ...]]:
        """Where each sample starts along the first axis, and the shape that it then gets."""
        length, added = max(len(np.atleast_1d(array)), 1), array.ndim - len(spec.shape)
        if added == 1:
            rows, shape = 1, array.shape[1:]
        elif added == 0 and array.ndim:
            fixed = spec.shape[0] != DYNAMIC
            rows = spec.shape[0] if fixed else 1 if self.rows_apart else length
            shape = (min(rows, length), *array.shape[1:])
        else:  # one sample, which lacks the axis of the batch
            rows, shape = length, (1,) * (added == -1) + array.shape
        wanted = f"the model's input {quoted(name)} is {spec.dtype} {list(spec.shape)}"
        if (
            not array.size
            or ((array.dtype.kind == "f") != (spec.dtype.kind == "f") and not spec.scale)
            or len(shape) != len(spec.shape)
            or any(n not in (given, DYNAMIC) for given, n in zip(shape, spec.shape, strict=True))
        ):
            found = f"{label} is {array.dtype} {list(array.shape)}, but {wanted}"
            raise GemmserveError(f"{found}; stack such inputs along the first axis")
        if length % rows:
            log.warning("Left out the last %d rows of %s, as %s", length % rows, label, wanted)
        return range(0, length - rows + 1, rows), shape


def _typed(array: Array, spec: TensorSpec, label: str) -> Array:
    """Real numbers are quantized for an input that has a scale, so one file serves both forms."""
    if spec.scale and array.dtype.kind == "f" and spec.dtype.kind != "f":
        steps = np.rint(convert(array, FLOAT32, label) / np.float32(spec.scale)) + spec.zero_point
        array = np.clip(steps, np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
    return convert(array, EDGE_TYPES[spec.dtype], label)


def _is_image(path: Path) -> bool:
    """One that is named as an image counts even if it is broken, so that its owner hears of it."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return is_image_file(file.read(16))
