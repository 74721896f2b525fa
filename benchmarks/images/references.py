"""The photos, and what each model's own library makes of them in float32."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.kept import kept, kept_model
from gemmserve import Engine
from gemmserve.engine.importers.options import Precision
from gemmserve.engine.text.vectors import cosines
from gemmserve.kernels.buffers import Array

FOLDER = Path("build/images")  # for what is slow to make
STORE = FOLDER / "store"
VIT = "google/vit-base-patch16-224"
MODELS = (
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"),
    *(VIT, "facebook/dinov2-small"),
)
# All that scikit-image ships that a camera or a microscope took.
_PHOTOS = """astronaut brick camera cell chelsea clock_motion coffee coins grass gravel
    hubble_deep_field ihc microaneurysms moon motorcycle_left page retina rocket text"""
_CLEAR_LEAD, _LEAST_COSINE = 0.2, 0.995


class Results(NamedTuple):
    embeddings: Array
    logits: Array  # with no columns, if the model has no labels


class Closeness(NamedTuple):
    mean_loss: float  # 1 less the cosine
    worst_loss: float
    score_error: float | None = None
    same_five: int = 0  # photos with the same five best classes, in order
    clear: int = 0  # photos on which float32's best class leads by 0.2
    same_best: int = 0  # of those

    @property
    def faithful(self) -> bool:
        return 1 - self.worst_loss >= _LEAST_COSINE and self.same_best == self.clear


def photos() -> list[Path]:
    spec = find_spec("skimage")
    assert spec and spec.origin, "the photos come with scikit-image"
    folder = Path(spec.origin).with_name("data")
    return [next(folder.glob(f"{name}.[jp][pn]g")) for name in _PHOTOS.split()]


def stored(engine: Engine, source: str, precision: Precision) -> str:
    title = f"{source.partition('/')[2]}-{precision}"
    return kept_model(engine, title, source, precision=precision)


def remembered(source: str, maker: str, make: Callable[[], Results]) -> Results:
    path = FOLDER / source.partition("/")[2] / f"{maker}.npz"
    with np.load(kept(path, lambda to: np.savez(to, *make()))) as file:
        return Results(*file.values())


def reference(source: str, backend: str = "pil") -> Results:
    """`backend` is what transformers resizes with. timm always takes Pillow."""

    def make() -> Results:
        import torch
        from PIL import Image

        run = _timm(source) if source.startswith("timm/") else _transformers(source, backend)
        with torch.no_grad():
            rows = [run(Image.open(path).convert("RGB")) for path in photos()]
        return Results(*(torch.cat(part).numpy() for part in zip(*rows, strict=True)))

    return remembered(source, f"reference-{backend}", make)


def closeness(found: Results, exact: Results) -> Closeness:
    losses = 1 - cosines(found.embeddings, exact.embeddings)
    if not exact.logits.size:
        return Closeness(float(losses.mean()), float(losses.max()))
    got, wanted = _softmax(found.logits), _softmax(exact.logits)
    same = np.argsort(-got)[:, :5] == np.argsort(-wanted)[:, :5]
    second, first = np.sort(wanted)[:, -2:].T
    clear = first - second >= _CLEAR_LEAD
    counts = (int(one.sum()) for one in (same.all(axis=1), clear, same[clear, 0]))
    error = float(np.abs(got - wanted).max())
    return Closeness(float(losses.mean()), float(losses.max()), error, *counts)


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _timm(source: str) -> Callable[[Any], tuple[Any, Any]]:
    import timm

    model = timm.create_model(f"hf_hub:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def run(photo: Any) -> tuple[Any, Any]:
        features = model.forward_features(transform(photo)[None])
        return model.forward_head(features, pre_logits=True), model.forward_head(features)

    return run


def _transformers(source: str, backend: str) -> Callable[[Any], tuple[Any, Any]]:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(source, backend=backend)
    [kind] = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, kind).from_pretrained(source, use_kernels=False).eval()

    def run(photo: Any) -> tuple[Any, Any]:
        state = model.base_model(**processor(photo, return_tensors="pt"))
        hidden = state.last_hidden_state
        embedding = hidden[:, 0] if hidden.ndim == 3 else state.pooler_output.flatten(1)
        return embedding, model.classifier(embedding) if "Class" in kind else embedding[:, :0]

    return run
