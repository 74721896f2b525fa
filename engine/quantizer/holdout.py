"""Sets some inputs aside to judge by. Only their contents decide which, and in what order."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.fidelity.samples import Sample
from gemmserve.kernels.buffers import UINT8, Array

_ONE_IN = 5
_MOST_HELD_OUT = 200
_ENOUGH = 20
_CELLS = 8  # along each side of a thumbnail
_ALIKE = 3  # the most by which the cells of a photo and of its resized or recompressed copy differ

log = logging.getLogger("gemmserve")


class _Entry(NamedTuple):
    sample: Sample
    thumbnail: Array | None


def hold_out(samples: Iterable[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to calibrate on, and those that are held out. Equal inputs count once."""
    by_digest: dict[bytes, _Entry] = {}
    for sample in samples:
        try:
            inputs = sample.load()
        except GemmserveError as error:
            if not sample.is_pixels:
                raise
            log.warning("Left out an image: %s", str(error).partition(";")[0])
            continue
        digest = hashlib.sha256()
        for _, array in sorted(inputs.items()):
            digest.update(f"{array.shape}".encode() + array.tobytes())
        thumbnail = _thumbnail(next(iter(inputs.values()))[0]) if sample.is_pixels else None
        by_digest[digest.digest()] = _Entry(sample, thumbnail)
    entries = [by_digest[key] for key in sorted(by_digest)]
    if len(entries) < _ONE_IN:
        found = f"needs at least {_ONE_IN} different inputs, but has {len(entries)}"
        raise invalid("calibrate", f"{found}; give 100 or so like those that you will send")
    if len(entries) < _ENOUGH:
        log.warning("%d different inputs are few to calibrate on; 100 are better", len(entries))
    held_out = _held_out(entries, min(len(entries) // _ONE_IN, _MOST_HELD_OUT))
    shown = [entry.sample for index, entry in enumerate(entries) if index not in held_out]
    return shown, [entries[index].sample for index in sorted(held_out)]


def _held_out(entries: list[_Entry], count: int) -> set[int]:
    """An image takes along those that look like it, which would give it away."""
    chosen: set[int] = set()
    if all(entry.thumbnail is not None for entry in entries):
        cells = np.array([entry.thumbnail for entry in entries], np.int16)
        for index in range(min(len(entries), _ONE_IN * count)):
            alike = np.flatnonzero(np.abs(cells - cells[index]).max(axis=1) <= _ALIKE).tolist()
            if len(chosen) < count and len(chosen.union(alike)) <= 2 * count:
                chosen.update(alike)
    return chosen or set(range(count))  # if all look alike, so will those that are sent


def _thumbnail(pixels: Array) -> Array:
    """The means of a grid of cells, of pixels [H, W, C]."""
    bands = np.array_split(pixels, min(_CELLS, len(pixels)))
    cells = (cell for one in bands for cell in np.array_split(one, min(_CELLS, one.shape[1]), 1))
    means = [cell.sum(axis=(0, 1)) // cell[..., 0].size for cell in cells]
    return np.array(means, UINT8).ravel()
