"""The text peers run the model that we run, and the verdicts follow the published bounds."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.harness.race import Best
from benchmarks.peers.text import PEERS
from benchmarks.text import speed
from benchmarks.text.fidelity import is_faithful
from gemmserve import Engine
from gemmserve.engine.text.card import Fidelity

WORDS = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
WORDS += "abcdefgh"
TEXTS = ["a", "h g " * 60, "b c d e", "f f a"]
PARTS = {
    "bert": ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"),
    "mpnet": ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"),
}


@pytest.fixture(scope="module", params=PARTS)
def folder(request, tmp_path_factory):
    family, folder, width = request.param, tmp_path_factory.mktemp("model"), 32
    rng, weights = np.random.default_rng(0), {}
    tables = {"embeddings.word_embeddings": len(WORDS), "embeddings.position_embeddings": 130}
    tables |= {"embeddings.token_type_embeddings": 2} if family == "bert" else {}
    shapes = {f"{name}.weight": (rows, width) for name, rows in tables.items()}
    shapes |= {"encoder.relative_attention_bias.weight": (32, 2)} if family == "mpnet" else {}
    parts = [f"attention.{part}" for part in PARTS[family]]
    parts += ["intermediate.dense", "output.dense", "output.LayerNorm"]
    for part in "embeddings.LayerNorm", *(f"encoder.layer.0.{part}" for part in parts):
        shapes[f"{part}.weight"] = (width,) * (1 if part.endswith("Norm") else 2)
        shapes[f"{part}.bias"] = (width,)
    for name, shape in shapes.items():
        spread = 3 if "relative" in name else 0.3
        weights[name] = rng.normal(name.endswith("Norm.weight"), spread, shape).astype(np.float32)
    save_file(weights, folder / "model.safetensors")

    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("[SEP]", 6), ("[CLS]", 5)] if family == "bert" else [("</s>", 2), ("<s>", 0)]
    tokenizer.post_processor = processors.BertProcessing(*ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": family, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"hidden_size": width, "intermediate_size": width, "layer_norm_eps": 1e-5}
    config |= {"vocab_size": len(WORDS), "max_position_embeddings": 130}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    return folder


@pytest.mark.parametrize("peer", ["ort-float32", "openvino-float32"])
def test_a_peer_gives_our_embeddings_whatever_its_padding(folder, peer, tmp_path):
    pytest.importorskip(PEERS[peer].library)
    with Engine(devices="cpu", threads=1) as engine:
        engine.models.put("model", folder, precision="float32", truncate=True)
        expected = engine.embed("model", TEXTS, normalize=True)
    embed = PEERS[peer].build(folder, tmp_path, 1)
    for batch in 1, 3:
        np.testing.assert_allclose(embed(TEXTS, batch), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "verdicts"),
    [
        ({"mean_cosine": 1, "worst_cosine": 0.9999995}, (True, True)),
        ({"mean_cosine": 0.9996, "worst_cosine": 0.9981}, (True, False)),
        ({"mean_cosine": 0.9994, "worst_cosine": 0.999}, (False, False)),
        ({"mean_cosine": 0.9999, "worst_cosine": 0.997}, (False, False)),
        ({"worst_score_error": 0}, (True, True)),
        ({"worst_score_error": 0.04}, (True, False)),
        ({"worst_score_error": 0.06}, (False, False)),
    ],
)
def test_the_bounds_of_int8_and_float32(fields, verdicts):
    assert tuple(is_faithful(Fidelity(**fields), one) for one in ("int8", "float32")) == verdicts


def test_only_a_faithful_peer_sets_the_first_ratio():
    rough = Fidelity(mean_cosine=0.99, worst_cosine=0.9)
    found = {speed.US: None, "close": None, "rough": rough}
    contenders = {name: speed.Contender(None, one, False) for name, one in found.items()}
    best = {speed.US: Best(2, 1), "close": Best(6, 1), "rough": Best(1, 1)}
    record = speed._record(best, contenders, 10)
    assert (record["over_faithful"], record["over_any"]) == (3, 0.5)
