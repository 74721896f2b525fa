"""Tiny image models with seeded weights, as transformers and timm save them, and some photos."""

import io
import json
from functools import cache

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.engine.importers.networks import Net

LABELS = ("cat", "dog", "größer", "eel", "fox", "gnu", "hen")
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROCESSORS = {
    "resnet": {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, **IMAGENET},
    "vit": {"size": 32},
    "dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 37},
        "crop_size": {"height": 32, "width": 24},
        **IMAGENET,
    },
}
WIDTH = 32


@cache
def photo(seed=0, size=(61, 47)):
    """Smooth patches of colour. Nothing in it is symmetric."""
    patches = np.random.RandomState(seed).randint(0, 256, (5, 6, 3)).astype(np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


PHOTOS = (photo(0), photo(1, (40, 75)), photo(2, (20, 20)), photo(3, (102, 64)))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


class Weights(dict):
    def __init__(self):
        self.random = np.random.RandomState(0)

    def add(self, name, *shape, mean=0.0, spread=0.3):
        self[name] = (mean + spread * self.random.uniform(-1, 1, shape)).astype(np.float32)

    def product(self, name, *shape, bias=True):
        self.add(f"{name}.weight", *shape, spread=(4 / np.prod(shape[1:])) ** 0.5)
        if bias:
            self.add(f"{name}.bias", shape[0])

    def norm(self, name, width):
        self.add(f"{name}.weight", width, mean=1)
        self.add(f"{name}.bias", width)

    def conv(self, conv, norm, *shape):
        self.product(conv, *shape, bias=False)
        self.norm(norm, shape[0])
        self.add(f"{norm}.running_mean", shape[0])
        self.add(f"{norm}.running_var", shape[0], mean=1)


def write(folder, weights, config, processor=None):
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    if processor is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _hub_config(kind, name, classifies, **settings):
    config = {"model_type": kind, "architectures": [f"{name}Model"], **settings}
    if classifies:
        config["architectures"] = [f"{name}ForImageClassification"]
        config["id2label"] = dict(enumerate(LABELS))
    return config


def _blocks(before, widths, depths, bottleneck, inner=lambda width: width // 4, groups=1):
    """The stage, the place, the shapes of the layers, and that of any shortcut."""
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for place in range(depth):
            n = inner(width)
            shapes = [(width, before, 3, 3), (width, width, 3, 3)]
            if bottleneck:
                shapes = [(n, before, 1, 1), (n, n // groups, 3, 3), (width, n, 1, 1)]
            yield stage, place, shapes, (width, before, 1, 1) if width != before else None
            before = width


def resnet(folder, classifies=True, layer_type="bottleneck", **settings):
    weights, prefix, widths, depths = Weights(), "resnet." * classifies, [16, WIDTH], [1, 2]

    def conv(name, shape):
        weights.conv(f"{prefix}{name}.convolution", f"{prefix}{name}.normalization", *shape)

    conv("embedder.embedder", (8, 3, 7, 7))
    for stage, place, shapes, shortcut in _blocks(8, widths, depths, layer_type == "bottleneck"):
        block = f"encoder.stages.{stage}.layers.{place}"
        for index, shape in enumerate(shapes):
            conv(f"{block}.layer.{index}", shape)
        if shortcut:
            conv(f"{block}.shortcut", shortcut)
    if classifies:
        weights.product("classifier.1", len(LABELS), WIDTH)
    shape = {"embedding_size": 8, "hidden_sizes": widths, "depths": depths}
    config = _hub_config("resnet", "ResNet", classifies, layer_type=layer_type, **shape, **settings)
    return write(folder, weights, config, PROCESSORS["resnet"])


TIMM_WIDTHS = (8, 16, 24, WIDTH)


def timm_resnet(folder, architecture="resnet18", classes=7, **settings):
    """The library's own networks of these names are far wider."""
    weights, is_next = Weights(), architecture.startswith("resnext")
    weights.conv("conv1", "bn1", 64, 3, 7, 7)
    blocks = _blocks(64, TIMM_WIDTHS, [1, 2, 1, 1], is_next, lambda width: width // 2, groups=2)
    for stage, place, shapes, shortcut in blocks:
        block = f"layer{stage + 1}.{place}"
        for index, shape in enumerate(shapes, 1):
            weights.conv(f"{block}.conv{index}", f"{block}.bn{index}", *shape)
        if shortcut:
            weights.conv(f"{block}.downsample.0", f"{block}.downsample.1", *shortcut)
    if classes:
        weights.product("fc", classes, WIDTH)
    data = {"input_size": [3, 40, 40], "interpolation": "bicubic", "crop_pct": 0.93}
    data |= {"mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"], **settings}
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": data}
    return write(folder, weights, config | ({"label_names": LABELS} if classes == 7 else {}))


def transformer(folder, kind="vit", classifies=True, processor=None, **settings):
    weights, is_vit = Weights(), kind == "vit"
    prefix, side = f"{kind}." * classifies, 32 if is_vit else 48
    weights.product(f"{prefix}embeddings.patch_embeddings.projection", WIDTH, 3, 8, 8)
    weights.add(f"{prefix}embeddings.cls_token", 1, 1, WIDTH)
    weights.add(f"{prefix}embeddings.position_embeddings", 1, 1 + (side // 8) ** 2, WIDTH, spread=1)
    names = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
    *norms, widen, narrow = names if is_vit else ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
    for at in (f"{prefix}encoder.layer.{index}." for index in range(2)):
        for name in "attention.query", "attention.key", "attention.value", "output.dense":
            weights.product(f"{at}attention.{name}", WIDTH, WIDTH)
        weights.product(at + widen, 2 * WIDTH, WIDTH)
        weights.product(at + narrow, WIDTH, 2 * WIDTH)
        for index, name in enumerate(norms, 1):
            weights.norm(at + name, WIDTH)
            if not is_vit:
                weights.add(f"{at}layer_scale{index}.lambda1", WIDTH, mean=0.6)
    weights.norm(f"{prefix}layernorm", WIDTH)
    if classifies:
        weights.product("classifier", len(LABELS), WIDTH if is_vit else 2 * WIDTH)
    shape = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"image_size": side, "patch_size": 8, "intermediate_size": 2 * WIDTH, "mlp_ratio": 2}
    config = _hub_config(kind, "ViT" if is_vit else "Dinov2", classifies, **shape | settings)
    return write(folder, weights, config, processor or PROCESSORS[kind])


CASES = {
    "resnet": resnet,
    "resnet-basic": lambda at: resnet(at, False, "basic", downsample_in_first_stage=True),
    "resnet-v1": lambda at: resnet(at, downsample_in_bottleneck=True),
    "timm": timm_resnet,
    "timm-resnext": lambda at: timm_resnet(at, "resnext50_32x4d", 0, crop_mode="squash"),
    "vit": transformer,
    "vit-bare": lambda at: transformer(at, classifies=False, hidden_act="gelu_new"),
    "dinov2": lambda at: transformer(at, "dinov2", classifies=False),
    "dinov2-labels": lambda at: transformer(at, "dinov2"),
}


def onnx_classifier(shape=("n", 3, 16, 16), softmax=False):
    """The bytes of a file whose input is `x`, and which has a score for each of LABELS."""
    net = Net(shape)
    x = "x" if shape[1] in (1, 3) else net.Transpose("x", perm=[0, 3, 1, 2])
    x = net.Relu(net.conv(x, 1 if shape[1] == 1 else 3, 8, (3, 3), 2))
    logits = net.linear(net.Flatten(net.GlobalAveragePool(x)), 8, len(LABELS))
    if softmax:
        net.Softmax(logits)
    return net.model().SerializeToString()
