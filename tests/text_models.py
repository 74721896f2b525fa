"""Tiny seeded text models of each family, in folders as the hub has them."""

import json
import string
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

FAMILIES = ("bert", "distilbert", "roberta", "mpnet", "modernbert")
HIDDEN, WIDE, HEADS, LAYERS, MAX_TOKENS = 64, 96, 2, 2, 128
WORDS = "a the cat dog on mat sat ran is good bad film what where query passage".split()  # noqa: SIM905
_LETTERS = string.ascii_lowercase + string.digits
# The padding's id is 1, as in RoBERTa and MPNet.
VOCABULARY = [
    *("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"),
    *dict.fromkeys([*WORDS, *_LETTERS, *".,:?!"]),
    *(f"##{letter}" for letter in _LETTERS),
]
_CLASSES = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta", "mpnet": "MPNet"}
_CLASSES["modernbert"] = "ModernBert"


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def make_tokenizer():
    ids = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(VOCABULARY[:5])
    tokenizer.enable_truncation(16)  # as real files do. It is not the model's limit
    tokenizer.enable_padding(length=16, pad_id=1)
    return tokenizer


class _Weights(dict):
    def __init__(self, seed):
        self.seed = seed

    def draw(self, name, shape, spread, mean=0.0):
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        self[name] = np.float32((rng.random(shape) * 2 - 1) * spread + mean)

    def linear(self, name, outputs=HIDDEN, inputs=HIDDEN, bias=True):
        self.draw(f"{name}.weight", (outputs, inputs), 1.7 / inputs**0.5)
        if bias:
            self.draw(f"{name}.bias", outputs, 0.2)

    def norm(self, name, bias=True):
        self.draw(f"{name}.weight", HIDDEN, 0.3, 1.0)
        if bias:
            self.draw(f"{name}.bias", HIDDEN, 0.2)


# Query, key, value, their mix, a norm, the two wide products, and a norm.
_BERT = "attention.self.query attention.self.key attention.self.value attention.output.dense "
_LAYERS = {
    "bert": _BERT + "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
    "mpnet": "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
    "attention.LayerNorm intermediate.dense output.dense output.LayerNorm",
}
_HEADS = {
    "bert": ("bert.pooler.dense", "classifier"),
    "distilbert": ("pre_classifier", "classifier"),
}


def _bert_like(weights, family, top, labels):
    positions = MAX_TOKENS + 2 * (family in ("roberta", "mpnet"))
    types = {"bert": 2, "roberta": 1}.get(family, 0)
    tables = {"word": len(VOCABULARY), "position": positions, "token_type": types}
    for name, rows in tables.items():
        if rows:
            weights.draw(f"{top}embeddings.{name}_embeddings.weight", (rows, HIDDEN), 1.0)
    weights.norm(f"{top}embeddings.LayerNorm")
    if family == "mpnet":
        weights.draw(f"{top}encoder.relative_attention_bias.weight", (32, HEADS), 2.0)
    for index in range(LAYERS):
        at = f"{top}{'transformer' if family == 'distilbert' else 'encoder'}.layer.{index}."
        *square, first, widen, narrow, second = _LAYERS.get(family, _LAYERS["bert"]).split()
        for name in square:
            weights.linear(at + name)
        weights.linear(at + widen, WIDE)
        weights.linear(at + narrow, HIDDEN, WIDE)
        weights.norm(at + first)
        weights.norm(at + second)
    if labels:
        hidden, last = _HEADS.get(family, ("classifier.dense", "classifier.out_proj"))
        weights.linear(hidden)
        weights.linear(last, len(labels))
    config = {"max_position_embeddings": positions, "type_vocab_size": types}
    if family == "distilbert":
        return config | {"dim": HIDDEN, "hidden_dim": WIDE, "n_heads": HEADS, "n_layers": LAYERS}
    return config | _SIZES | {"layer_norm_eps": 1e-5}


_SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDE}
_SIZES |= {"num_attention_heads": HEADS, "num_hidden_layers": LAYERS}


def _modernbert(weights, family, top, labels):
    weights.draw(f"{top}embeddings.tok_embeddings.weight", (len(VOCABULARY), HIDDEN), 1.0)
    norms = ["embeddings.norm", "final_norm"]
    for index in range(LAYERS):
        shapes = {"attn.Wqkv": [3 * HIDDEN], "attn.Wo": [], "mlp.Wi": [2 * WIDE]}
        for name, shape in (shapes | {"mlp.Wo": [HIDDEN, WIDE]}).items():
            weights.linear(f"{top}layers.{index}.{name}", *shape, bias=False)
        norms += [f"layers.{index}.mlp_norm"] + [f"layers.{index}.attn_norm"] * (index > 0)
    for name in norms:
        weights.norm(top + name, bias=False)
    if labels:
        weights.linear("head.dense", bias=False)
        weights.norm("head.norm", bias=False)
        weights.linear("classifier", len(labels))
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    local = {"local_attention": 8, "classifier_pooling": "mean"}
    return _SIZES | special | local | {"max_position_embeddings": MAX_TOKENS}


def text_model(folder, family="bert", *, labels=(), pooling="mean", normalize=True, seed=0, **more):
    """Writes a model, and returns its folder.

    With `labels` it is a classifier, or with one a reranker. Otherwise it has the modules of
    sentence-transformers, with `more` in their settings: `prompts` and `default_prompt_name`.
    """
    weights, modern = _Weights(seed), family == "modernbert"
    top = ("model." if modern else f"{family}.") if labels else ""
    config = (_modernbert if modern else _bert_like)(weights, family, top, labels)
    kind = _CLASSES[family] + ("ForSequenceClassification" if labels else "Model")
    config |= {"model_type": family, "architectures": [kind], "vocab_size": len(VOCABULARY)}
    config |= {"pad_token_id": 1} | ({"id2label": dict(enumerate(labels))} if labels else {})
    write_json(folder / "config.json", config)
    save_file(weights, folder / "model.safetensors")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    own = {"bert": "BertTokenizer", "distilbert": "DistilBertTokenizer"}
    settings = {"tokenizer_class": own.get(family, "PreTrainedTokenizerFast"), "pad_token": "[PAD]"}
    write_json(folder / "tokenizer_config.json", settings)
    if not labels:
        kinds = ["Transformer", "Pooling"] + ["Normalize"] * normalize
        write_modules(folder, *kinds)
        settings = {"word_embedding_dimension": HIDDEN, "pooling_mode": pooling}
        write_json(folder / "1_Pooling/config.json", settings)
        write_json(folder / "config_sentence_transformers.json", more)
    return folder


def write_modules(folder, *kinds):
    entries = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}" * (index > 0)}
        | {"type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", entries)
