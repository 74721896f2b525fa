"""Classifies a photo with a quantized ResNet, in one call to a server.

    pip install ".[examples]"
    gemmserve serve &
    python -m examples.resnet_onnx

It downloads the published weights, exports them with PyTorch, quantizes them with ONNX Runtime
and uploads the result. For one file, the logits have the same digest on every device.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
from pathlib import Path

import numpy as np

from examples import resnet
from gemmserve import Client, GemmserveError

CATS = {281: "tabby", 282: "tiger cat", 283: "Persian cat", 284: "Siamese cat", 285: "Egyptian cat"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", nargs="?", choices=resnet.NAMES, default="resnet18")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--device", default="auto", help="auto, cpu, opencl or a device's id")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="keeps the files")
    options = parser.parse_args()

    with Client(options.url) as client:
        client.devices()  # fails before the download if there is no server
        client.models.put(options.name, resnet.prepare(options.name, options.folder))
        image = np.load(options.folder / "chelsea.npy")
        logits = client.infer(options.name, {"image": image}, device=options.device)["logits"].data

    best = int(logits.argmax())
    print(f"class {best} ({CATS.get(best, 'not a cat')})")
    print(f"logits sha256:{hashlib.sha256(logits.tobytes()).hexdigest()}")


if __name__ == "__main__":
    try:
        main()
    except GemmserveError as error:
        sys.exit(str(error))
