"""Embeds sentences, stores them as int8, searches them with `top_k`, and reranks the best.

    make example ARGS=search_sentences

The sentences are those of Python's language reference, which comes with Python. Some are held out
as queries, to measure how many of float32's ten best matches the stored rows give.
"""

from __future__ import annotations

import re
from pydoc_data.topics import topics

import numpy as np

from examples.common import announce, command_line, connected

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES, AT_ONCE, CANDIDATES, K = 300, 1000, 30, 10


def reference_sentences() -> list[str]:
    """The distinct sentences of prose, shuffled."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = {sentence for text in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)}
    prose = sorted(sentence for sentence in found if re.fullmatch(r"[A-Z].{30,300}\.", sentence))
    return [prose[index] for index in np.random.default_rng(0).permutation(len(prose))]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("question", nargs="?", default="How do I catch several exceptions?")
    options = parser.parse_args()
    question, device, sentences = options.question, options.device, reference_sentences()
    held_out, stored = sentences[:QUERIES], sentences[QUERIES:]

    with connected(options.url) as client:
        for name, source in ("example-embedder", EMBEDDER), ("example-reranker", RERANKER):
            if name not in client.models.list():
                announce(f"Importing {source}")
                client.models.put(name, source, precision="int8")

        announce(f"Embedding {len(stored)} sentences")
        first = client.embed("example-embedder", stored[:AT_ONCE], device=device)
        client.weights.put("sentences", first, quantize="int8", axis=0)
        later = client.embed("example-embedder", stored[AT_ONCE:], device=device)
        client.weights.append("sentences", later)

        # The vectors have the length 1, so their products are cosines.
        queries = client.embed("example-embedder", [question, *held_out], device=device)
        best = client.gemm(queries, "sentences", transpose_b=True, top_k=CANDIDATES, device=device)
        indices = best["indices"].data

        candidates = [stored[index] for index in indices[0]]
        ranked = client.rerank("example-reranker", question, candidates, top_k=3, device=device)

    print(question)
    for index, score in ranked:
        print(f"  {score:.3f}  {candidates[index]}")
    exact = np.argsort(-(queries[1:] @ np.vstack([first, later]).T), axis=1)[:, :K]
    recall = np.mean([np.isin(*pair) for pair in zip(exact, indices[1:, :K], strict=True)])
    print(f"recall@{K} against float32: {recall:.4f} ({QUERIES} queries, {len(stored)} sentences)")


if __name__ == "__main__":
    main()
