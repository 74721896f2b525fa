"""The models that are measured, and the results that they should give on the corpus."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.kept import kept
from benchmarks.peers.text import pytorch
from benchmarks.text import corpus
from gemmserve.engine.importers.download import HubId, download
from gemmserve.engine.text.card import Task
from gemmserve.kernels.buffers import Array

FOLDER = Path("build/text")  # for what is slow to make


@dataclass(frozen=True)
class Model:
    source: str
    task: Task = "embed"

    @property
    def name(self) -> str:
        return self.source.partition("/")[2]

    @property
    def folder(self) -> Path:
        return download(HubId(self.source), lambda _: None)

    @property
    def texts(self) -> list[Any]:
        return list(corpus.pairs() if self.task == "rerank" else corpus.texts())

    def results(self, maker: str, make: Callable[[], Array]) -> Array:
        """Someone's results on the corpus, which are made only once."""
        digest = hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:8]
        path = FOLDER / self.name / f"{maker}-{digest}.npy"
        return np.asarray(np.load(kept(path, lambda to: np.save(to, make()))))

    def reference(self) -> Array:
        arguments = self.source, self.task, self.texts
        return self.results("reference", lambda: pytorch.reference(*arguments))


MINILM = Model("sentence-transformers/all-MiniLM-L6-v2")
MPNET = Model("sentence-transformers/all-mpnet-base-v2")
MULTILINGUAL = Model("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
MODERNBERT = Model("answerdotai/ModernBERT-base")
MODELS = (
    MINILM,
    MPNET,
    Model("intfloat/e5-small-v2"),
    MULTILINGUAL,
    Model("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"),
    Model("FacebookAI/roberta-base"),  # this and the next are pooled by the mean
    MODERNBERT,
)


def matching(pattern: str, models: Iterable[Model]) -> list[Model]:
    return [model for model in models if re.search(pattern, model.name, re.IGNORECASE)]
