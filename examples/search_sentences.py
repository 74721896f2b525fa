"""Stores sentence embeddings as int8, and answers float queries with `top_k`.

    make example ARGS=search_sentences

The sentences are those of Python's language reference, which comes with Python. Some are held out
as queries, to measure how many of float32's ten best matches the server finds.
"""

from __future__ import annotations

import os
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from examples.common import announce, command_line, connected

Array = NDArray[Any]

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERIES, K = 300, 10


def reference_sentences() -> list[str]:
    """The distinct sentences of prose, shuffled."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = {sentence for text in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)}
    prose = sorted(sentence for sentence in found if re.fullmatch(r"[A-Z].{30,300}\.", sentence))
    return [prose[index] for index in np.random.default_rng(0).permutation(len(prose))]


class Encoder:
    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
        import onnxruntime

        self._session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))

    def __call__(self, sentences: list[str]) -> Array:
        """Unit vectors, one a row."""
        vectors = np.array([self._mean_of_tokens(sentence) for sentence in sentences])
        units: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return units

    def _mean_of_tokens(self, sentence: str) -> Any:
        encoding = self._tokenizer.encode(sentence)
        ids = np.array(encoding.ids, np.int64)[None, : sum(encoding.attention_mask)]
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        return self._session.run(None, feed)[0][0].mean(axis=0)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("question", nargs="?", default="How do I catch several exceptions?")
    options = parser.parse_args()

    with connected(options.url) as client:
        announce(f"Embedding the sentences with {MODEL}")
        encode, sentences = Encoder(), reference_sentences()
        stored = sentences[QUERIES:]
        rows, queries = encode(stored), encode([options.question, *sentences[:QUERIES]])
        client.weights.put("sentences", rows, quantize="int8", axis=0)
        best = client.gemm(queries, "sentences", transpose_b=True, top_k=K, device=options.device)

    scores, indices = best["output"].data, best["indices"].data
    print(options.question)
    for score, index in zip(scores[0, :3], indices[0, :3], strict=True):
        print(f"  {score:.3f}  {stored[index]}")
    exact = np.argsort(-(queries[1:] @ rows.T), axis=1)[:, :K]
    recall = np.mean([np.isin(*pair) for pair in zip(exact, indices[1:], strict=True)])
    print(f"recall@{K} against float32: {recall:.4f} ({QUERIES} queries, {len(stored)} sentences)")


if __name__ == "__main__":
    main()
