"""Classifies a photo with a quantized ResNet, in one call to a server.

    make example ARGS=resnet_onnx

It downloads the published weights, exports them with PyTorch, quantizes them with ONNX Runtime
and uploads the result. For one file, the logits have the same digest on every device.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from examples import resnet
from examples.common import announce, command_line, connected, print_class


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("name", nargs="?", choices=resnet.NAMES, default="resnet18")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="keeps the files")
    options = parser.parse_args()

    with connected(options.url) as client:
        file = resnet.prepare(options.name, options.folder)
        announce(f"Storing {file} as {options.name}")
        client.models.put(options.name, file)
        image = np.load(options.folder / "chelsea.npy")
        logits = client.infer(options.name, {"image": image}, device=options.device)["logits"].data

    print_class(logits)


if __name__ == "__main__":
    main()
