"""Classifies a photo with ResNet-18, sending each convolution and the last GEMM to a server.

    make example ARGS=resnet18_layers

The server adds integers exactly, and this side only ever rounds one operation at a time, so the
logits have the same digest on every device and every machine.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from examples.common import announce, command_line, connected, print_class
from gemmserve import Client, Tensor

Array = NDArray[Any]
Arrays = dict[str, Array]

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SIDE = 224


def quantize_layer(name: str, weights: Array, bias: Array) -> Arrays:
    """Symmetric int8, with a scale for each output channel, which is the first axis."""
    largest = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
    scale = np.maximum(largest / 127, 1e-12).astype(np.float32)  # training leaves dead channels
    return {
        f"{name}.weights": np.rint(weights / scale).astype(np.int8, order="C"),
        f"{name}.scale": scale.ravel(),
        f"{name}.bias": bias,
    }


def download_parameters() -> Arrays:
    """The trained layers, each with its batch norm folded in."""
    from huggingface_hub import hf_hub_download

    checkpoint = load_file(hf_hub_download(MODEL, "model.safetensors"))
    trained = {name: array.astype(np.float64) for name, array in checkpoint.items()}
    parameters = quantize_layer("fc", trained["fc.weight"], trained["fc.bias"])
    for name in (key.removesuffix(".weight") for key in trained if trained[key].ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = trained[f"{norm}.weight"] / np.sqrt(trained[f"{norm}.running_var"] + 1e-5)
        bias = trained[f"{norm}.bias"] - gain * trained[f"{norm}.running_mean"]
        ohwi = trained[f"{name}.weight"].transpose(0, 2, 3, 1)
        parameters |= quantize_layer(name, ohwi * gain[:, None, None, None], bias)
    return parameters


def centre_crops(*photos: Array) -> Array:
    corners = [(np.array(photo.shape[:2]) - SIDE) // 2 for photo in photos]
    return np.stack(
        [photo[y : y + SIDE, x : x + SIDE] for photo, (y, x) in zip(photos, corners, strict=True)]
    )


def real(tensor: Tensor) -> Array:
    return np.asarray((tensor.data.astype(np.float64) - tensor.zero_point) * np.array(tensor.scale))


def max_pool(x: Tensor) -> Tensor:
    """3×3 at stride 2. No value is below 0, so that serves as padding."""
    padded = np.pad(x.data, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return Tensor(windows[:, ::2, ::2].max(axis=(4, 5)), scale=x.scale, zero_point=x.zero_point)


class ResNet18:
    """Activations are NHWC uint8. The first batch calibrates them, unless the parameters do."""

    def __init__(self, client: Client, device: str, parameters: Arrays) -> None:
        self.client, self.device, self.parameters = client, device, parameters
        for name in (key.removesuffix(".weights") for key in parameters if ".weights" in key):
            weights, scale = parameters[f"{name}.weights"], parameters[f"{name}.scale"]
            client.weights.put(f"resnet18.{name}", Tensor(weights, scale=scale, axis=0))

    def logits(self, photos: Array) -> Array:
        x = self.quantize("input", (photos / 255 - MEAN) / DEVIATION)
        x = max_pool(self.conv("conv1", x, stride=2, relu=True))
        for stage in (1, 2, 3, 4):
            x = self.block(f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
            x = self.block(f"layer{stage}.1", x, stride=1)
        # In float64 these few products of a byte and a float32 add up exactly, in any order.
        features = self.quantize("pool", real(x).mean(axis=(1, 2)))
        result = self.client.gemm(
            a=features,
            b="resnet18.fc",
            transpose_b=True,
            bias=self.bias("fc", features),
            output={"dtype": "float32"},
            device=self.device,
        )
        return np.asarray(result.data)

    def block(self, name: str, x: Tensor, stride: int) -> Tensor:
        y = self.conv(f"{name}.conv2", self.conv(f"{name}.conv1", x, stride, relu=True))
        shortcut = x if stride == 1 else self.conv(f"{name}.downsample.0", x, stride)
        return self.quantize(name, np.maximum(real(y) + real(shortcut), 0))

    def conv(self, name: str, x: Tensor, stride: int = 1, relu: bool = False) -> Tensor:
        def run(output: dict[str, Any]) -> Tensor:
            return self.client.conv(
                input=x,
                weights=f"resnet18.{name}",
                bias=self.bias(name, x),
                layout="NHWC",
                strides=stride,
                pads=self.parameters[f"{name}.weights"].shape[1] // 2,
                activation="relu" if relu else None,
                output=output,
                device=self.device,
            )

        levels = self.levels(name, lambda: run({"dtype": "float32"}).data)
        return run({"dtype": "uint8", **levels})

    def bias(self, name: str, x: Tensor) -> Array:
        """In the units of the layer's sums."""
        unit = self.parameters[f"{name}.scale"].astype(np.float64) * np.array(x.scale)
        steps = np.rint(self.parameters[f"{name}.bias"] / unit)
        return np.asarray(np.clip(steps, -(2**31), 2**31 - 1), np.int32)

    def quantize(self, name: str, values: Array) -> Tensor:
        levels = self.levels(name, lambda: values)
        steps = np.rint(values / levels["scale"]) + levels["zero_point"]
        return Tensor(np.clip(steps, 0, 255).astype(np.uint8), **levels)

    def levels(self, name: str, observe: Callable[[], Array]) -> dict[str, Any]:
        """The scale and zero point that span all that calibration saw of an activation."""
        if f"{name}.range" not in self.parameters:
            seen = observe()
            self.parameters[f"{name}.range"] = np.array([seen.min(initial=0), seen.max(initial=0)])
        low, high = self.parameters[f"{name}.range"].tolist()
        scale = float(np.float32((high - low) / 255))
        return {"scale": scale, "zero_point": round(-low / scale)}


def calibrated_network(client: Client, device: str) -> ResNet18:
    """Calibrates on photos other than the one to classify, which it adds to the parameters."""
    from skimage import data

    network = ResNet18(client, device, download_parameters())
    motorcycle = data.stereo_motorcycle()[0]
    network.logits(centre_crops(data.astronaut(), data.coffee(), motorcycle))
    network.parameters["photo"] = centre_crops(data.chelsea())
    return network


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--save", type=Path, help="write the calibrated model and the photo here")
    parser.add_argument("--load", type=Path, help="use what --save wrote, and download nothing")
    options = parser.parse_args()

    with connected(options.url) as client:
        if options.load:
            network = ResNet18(client, options.device, load_file(options.load))
        else:
            announce("Downloading ResNet-18 and calibrating it")
            network = calibrated_network(client, options.device)
        if options.save:
            save_file(network.parameters, options.save)
        logits = network.logits(network.parameters["photo"])[0]
    print_class(logits)


if __name__ == "__main__":
    main()
