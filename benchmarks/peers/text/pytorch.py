"""sentence-transformers and transformers. Their results in float32 are what fidelity means."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.text import Embed
from gemmserve.kernels.buffers import Array


def load(model: str, task: str, dtype: str = "float32") -> Any:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers.utils import logging

    logging.disable_progress_bar()
    kind = SentenceTransformer if task == "embed" else CrossEncoder
    return kind(model, device="cpu", model_kwargs={"dtype": dtype, "use_kernels": False})


def build(folder: Path, converted: Path, threads: int, dtype: str = "float32") -> Embed:
    import torch

    torch.set_num_threads(threads)
    peer = load(str(folder), "embed", dtype)
    return lambda texts, batch: peer.encode(texts, batch_size=batch, show_progress_bar=False)


def reference(model: str, task: str, texts: list[Any]) -> Array:
    """Embeddings, or scores after the sigmoid or softmax. Each text runs alone, with no padding."""
    import torch

    peer = load(model, task)
    if task == "embed":
        return np.asarray(peer.encode(texts, batch_size=1))
    scores = []
    with torch.no_grad():
        for text in texts:
            inputs = peer.tokenizer([text], truncation=True, return_tensors="pt")
            logits = peer.model(**inputs).logits[0]
            scores.append(logits.sigmoid() if task == "rerank" else logits.softmax(0))
    return np.asarray(torch.stack(scores))
