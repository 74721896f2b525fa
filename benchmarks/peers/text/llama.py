"""llama.cpp with Q8_0 weights. pip compiles it for all that the CPU has. It has no MPNet."""

from __future__ import annotations

from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.harness.kept import kept
from benchmarks.peers.text import Embed
from benchmarks.peers.text.encoder import Encoder
from gemmserve.kernels.buffers import Array

_MOST_TOKENS = 512  # of a batch. Its attention spans all of them, so more would be slower


def build(folder: Path, converted: Path, threads: int) -> Embed:
    encoder = Encoder(folder)
    path = kept(converted / "q8_0.gguf", lambda path: _write(encoder, path))
    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), _MOST_TOKENS)
    peer = llama_cpp.Llama(
        str(path),
        embedding=True,
        flash_attn=True,
        n_threads=threads,
        n_threads_batch=threads,
        verbose=False,
        **sizes,
    )
    # Its own tokenizer would keep the start of a long text without the closing token.
    peer.tokenize = lambda text, *_, **__: encoder.tokenizer.encode(text.decode()).ids

    def embed(texts: list[str], batch: int) -> Array:
        parts = (texts[start : start + batch] for start in range(0, len(texts), batch))
        return np.array([row for part in parts for row in peer.embed(part)], np.float32)

    return embed


def _write(encoder: Encoder, path: Path) -> None:
    config, writer = encoder.config, gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_token_list(list(map(encoder.tokenizer.id_to_token, range(config["vocab_size"]))))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, array in encoder.weights.items():
        if name.startswith("encoder.") and array.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
        else:
            kind = gguf.GGMLQuantizationType.F32
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            stored = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(stored, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
