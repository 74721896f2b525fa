"""Images that are made on the spot, to balance a model's channels and to measure what int8 costs.

Each is a pile of shaded and striped ellipses of all sizes, whose edges and flat patches are about
as frequent as a photo's. All of it is integer arithmetic, so every machine makes the same.
"""

from __future__ import annotations

import numpy as np

from gemmserve.kernels.buffers import UINT8, Array

_SHAPES = (12, 40, 120, 300)  # in each of the images in turn


def probe_images(count: int, shape: tuple[int, int, int], seed: int) -> Array:
    """uint8 [count, height, width, channels]."""
    random = np.random.RandomState(seed)  # unlike NumPy's later generators, it never changes
    return np.stack([_draw(random, _SHAPES[i % len(_SHAPES)], *shape) for i in range(count)])


def _draw(random: np.random.RandomState, shapes: int, height: int, width: int, depth: int) -> Array:
    canvas = np.zeros((height, width, depth), np.int64)
    for index in range(shapes):
        most = 2 + 2 * max(height, width) // (2 + index // 2)
        tall, wide = random.randint(1 + most // 4, most, 2) if index else (4 * most, 4 * most)
        row, column = random.randint(0, (height, width))
        top, left = max(row - tall, 0), max(column - wide, 0)
        patch = canvas[top : row + tall, left : column + wide]
        y, x = np.indices(patch.shape[:2]) + np.array([top - row, left - column])[:, None, None]
        down, across, period = *random.randint(-48, 49, 2), random.randint(8, 64)
        stripes = (down * y + across * x) // (8 * period) % 2 * random.choice([0, 0, 20, 60])
        light = random.randint(10, 220) + down * y // tall + across * x // wide + stripes
        grain = random.randint(0, random.choice([2, 8, 32]), light.shape)
        inside = (y * wide) ** 2 + (x * tall) ** 2 <= (tall * wide) ** 2
        patch[inside] = (light + grain)[inside, None] + random.randint(-45, 46, depth)
    return canvas.clip(0, 255).astype(UINT8)
