"""Quantizes ResNet-50 on some photos, stores it as `resnet`, and classifies another photo.

    make example ARGS=classify_photo

The model's digest is the same on every machine, and the scores are the same on every device.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray
from skimage import data

from examples.common import announce, command_line, connected

_PHOTOS = ("astronaut", "brick", "camera", "coffee", "coins", "grass", "rocket")


def samples() -> Iterator[NDArray[Any]]:
    """scikit-image's photos, each whole and in four overlapping parts. Use more in earnest."""
    for name in _PHOTOS:
        yield (photo := getattr(data, name)())
        height, width = (2 * length // 3 for length in photo.shape[:2])
        for band in photo[:height], photo[-height:]:
            yield from (band[:, :width], band[:, -width:])


def main() -> None:
    options = command_line(__doc__).parse_args()
    with connected(options.url) as client:
        announce("Downloading ResNet-50 and quantizing it")
        digest = client.models.put("resnet", "microsoft/resnet-50", calibrate=samples())
        print(digest, client.models.describe("resnet").calibration, sep="\n")
        [best] = client.classify("resnet", images=[data.chelsea()], top_k=3, device=options.device)
    for label, score in best:
        print(f"{score:.4f} {label}")


if __name__ == "__main__":
    main()
