"""What is stored of a hub model that takes images: its graph, with the weights, and its card."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from gemmserve.engine.errors import invalid
from gemmserve.engine.images.card import ImageCard, Preprocessing
from gemmserve.engine.images.stored import card_member
from gemmserve.engine.importers.hub import preprocessors
from gemmserve.engine.importers.hub.fallback import trial_backend
from gemmserve.engine.importers.hub.families import IMAGE_FAMILIES, resnet
from gemmserve.engine.importers.hub.folder import (
    UNALTERED,
    Checkpoint,
    Settings,
    has_classifier,
    refuse_adapter,
)
from gemmserve.engine.importers.hub.image_network import (
    EMBEDDING,
    INPUT,
    LOGITS,
    ImageFamily,
    ImageNetwork,
)
from gemmserve.engine.importers.hub.image_precision import quantize_products
from gemmserve.engine.importers.options import ImportOptions, needs_no_calibration
from gemmserve.engine.importers.saved import graph_members
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import default_float_mode

_IMAGENET_CLASSES = 1000


class ImageSettings(NamedTuple):
    config: Settings
    family: ImageFamily
    preprocessing: Preprocessing
    classifies: bool


def read_image_settings(folder: Path) -> ImageSettings | None:
    """None for a model that takes no images."""
    config = Settings.read(folder / "config.json", optional=True)
    refuse_adapter(folder)
    if "pretrained_cfg" in config.values:
        return _timm_settings(config)
    if (family := IMAGE_FAMILIES.get(config.get("model_type", str, ""))) is None:
        return None
    config.allow(**UNALTERED)
    classifies = has_classifier(config, "ForImageClassification")
    file, channels = folder / "preprocessor_config.json", config.get("num_channels", int, 3)
    preprocessing = preprocessors.from_transformers(Settings.read(file), channels, family.processor)
    return ImageSettings(config, family, preprocessing, classifies)


def collect_image_model(
    folder: Path, settings: ImageSettings, options: ImportOptions
) -> dict[str, Array]:
    config, family, preprocessing, classifies = settings
    if options.truncate:
        raise invalid("truncate", "is for a text model")
    with default_float_mode():
        net = ImageNetwork(config, Checkpoint(folder, family.prefixes), preprocessing.shape)
        family.build(net, classifies)
    graph = net.graph
    graph.outputs[LOGITS if classifies else EMBEDDING] = None
    scoring = {"multi_label_classification": "sigmoid", "regression": "identity"}
    labels = _labels(net) if classifies else ()
    usual = "sigmoid" if len(labels) == 1 else "softmax"
    card = ImageCard.model_validate(
        {
            "input": INPUT,
            "layout": "NCHW",
            "preprocessing": preprocessing,
            "embedding": EMBEDDING,
            "logits": LOGITS if classifies else None,
            "scores": scoring.get(config.get("problem_type", str, ""), usual),
            "labels": labels,
            "source": options.source,
            "revision": options.revision,
            "precision": "float32",
        }
    )
    if options.calibrate is not None and net.products:
        raise needs_no_calibration()
    if options.precision == "int8" and not net.products:
        raise invalid(
            "precision", "int8 needs samples for a convolutional network; use --calibrate"
        )
    if options.precision != "float32" and net.products:
        with trial_backend() as backend:
            forced = options.precision == "int8"
            graph, card = quantize_products(graph, card, net.products, forced, backend)
    return graph_members(graph) | card_member(card)


def _timm_settings(config: Settings) -> ImageSettings:
    name = config.get("architecture", str)
    if not resnet.TIMM_ARCHITECTURES.fullmatch(name):
        known = ["timm's resnetN", "wide_resnetN_2", "resnextN_GxWd"]
        raise config.refusal("architecture", name, known)
    config.allow(global_pool="avg", model_args={})
    preprocessing = preprocessors.from_timm(config.part("pretrained_cfg"))
    classes = config.get("num_classes", int, _IMAGENET_CLASSES)
    return ImageSettings(config, resnet.TIMM_FAMILY, preprocessing, classes > 0)


def _labels(net: ImageNetwork) -> tuple[str, ...]:
    config = net.config
    head = next(node for node in reversed(net.graph.nodes) if node.input(1))
    count = net.graph.constants[head.input(1)].shape[0]
    names = config.values.get("label_names") or config.values.get("id2label")
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not names and "pretrained_cfg" in config.values and count == _IMAGENET_CLASSES:
        # timm keeps these in its own package, and takes them for any model of so many classes.
        return tuple((files(__package__) / "imagenet_labels.txt").read_text("ascii").splitlines())
    named = Settings(names or {}, f"{config.name} (labels)").values
    return tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
