"""A sentence-transformers folder of BERT or MPNet, for the peers that only run its network."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.peers.text import Embed
from gemmserve.kernels.buffers import Array

_BERTS_NAMES = {
    "attn.q.": "self.query.",
    "attn.k.": "self.key.",
    "attn.v.": "self.value.",
    "attn.o.": "output.dense.",
    "attention.LayerNorm": "attention.output.LayerNorm",
}


class Encoder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
        settings = json.loads((folder / "sentence_bert_config.json").read_bytes())
        self.limit: int = settings["max_seq_length"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.limit)

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Under BERT's names."""
        from safetensors.numpy import load_file

        weights: dict[str, Array] = load_file(self._folder / "model.safetensors")
        for mpnets, berts in _BERTS_NAMES.items():
            weights = {name.replace(mpnets, berts): array for name, array in weights.items()}
        return weights

    def padded(self, run: Callable[[Array, Array], Array]) -> Embed:
        """`run` gives the tokens' states for int32 ids and a mask. They are pooled by the mean."""

        def embed(texts: list[str], batch: int) -> Array:
            tokens = [one.ids for one in self.tokenizer.encode_batch_fast(texts)]
            order = sorted(range(len(texts)), key=lambda index: -len(tokens[index]))
            sums = np.empty((len(texts), self.config["hidden_size"]), np.float32)
            for start in range(0, len(texts), batch):
                chosen = order[start : start + batch]
                ids, mask = np.zeros((2, len(chosen), len(tokens[chosen[0]])), np.int32)
                for row, index in enumerate(chosen):
                    length = len(tokens[index])
                    ids[row, :length], mask[row, :length] = tokens[index], 1
                sums[chosen] = np.einsum("tl,tlh->th", mask.astype(np.float32), run(ids, mask))
            return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

        return embed
