"""Records what transformers and timm make of the tiny image models, in float32.

With both installed, run `python -m tests.engine.images.make_expected` after changing a case.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.image_models import CASES, PHOTOS, TIMM_WIDTHS

# transformers would take our folder for a package of fused kernels. We want its plain code.
sys.modules["kernels"], os.environ["USE_HUB_KERNELS"] = None, "0"

import timm  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from timm.models import resnet  # noqa: E402


def of_timm(folder, config):
    shape = {"block": resnet.BasicBlock, "channels": TIMM_WIDTHS}
    if config["architecture"].startswith("resnext"):
        quarters = [width // 4 for width in TIMM_WIDTHS]
        shape = {"block": resnet.Bottleneck, "channels": quarters, "cardinality": 2}
    model = resnet.ResNet(layers=[1, 2, 1, 1], num_classes=config["num_classes"], **shape)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    transform = timm.data.create_transform(**config["pretrained_cfg"])
    pixels = torch.stack([transform(photo) for photo in PHOTOS])
    embedding = model.eval().forward_head(model.forward_features(pixels), pre_logits=True)
    found = {"input": pixels, "embedding": embedding}
    return found | ({"logits": model(pixels)} if config["num_classes"] else {})


def of_transformers(folder, config):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(list(PHOTOS), return_tensors="pt").pixel_values
    model = getattr(transformers, config["architectures"][0]).from_pretrained(folder).eval()
    state = model.base_model(pixels)
    is_resnet = config["model_type"] == "resnet"
    embedding = state.pooler_output.flatten(1) if is_resnet else state.last_hidden_state[:, 0]
    found = {"input": pixels, "embedding": embedding}
    return found | ({"logits": model(pixels).logits} if "id2label" in config else {})


@torch.no_grad()
def main(scratch):
    expected = {}
    for name, write in CASES.items():
        config = json.loads((write(scratch / name) / "config.json").read_text())
        found = (of_timm if "architecture" in config else of_transformers)(scratch / name, config)
        found["input"] = found["input"][:, :, ::5, ::5]  # a sample will do
        expected |= {f"{name} {key}": tensor.numpy() for key, tensor in found.items()}
    np.savez_compressed(Path(__file__).with_name("expected.npz"), **expected)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
