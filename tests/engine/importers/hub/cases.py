"""Tiny folders in each form that the importer reads, and the texts to run them on."""

import json
import string
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.text_models import FAMILIES, HIDDEN, VOCABULARY, text_model, write_json, write_modules

EXPECTED = Path(__file__).with_name("expected.npz")
SAVED = Path(__file__).with_name("saved_settings.json")

_LONG = " ".join(f"the {number} cats ran" for number in range(60))
TEXTS = (
    "",
    "cat",
    "The Cat sat on a MAT.",
    " é a\0b  👩‍👧 שלום 猫犬\r\n",
    "a [PAD] b [MASK] c <pad> d <mask> [X] Zebra the cat",
    _LONG,
)
PAIRS = (("what is a cat?", "The dog ran."), ("", "a"), ("a", ""), ("cat", _LONG), (_LONG, _LONG))
CONFIG, TOKENIZER = "config.json", "tokenizer_config.json"
POOLING, ENCODER = "1_Pooling/config.json", "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
LABELS = ("low", "middle", "high")
PROMPTS = {"prompts": {"query": "query: ", "passage": "the passage is ", "none": None}}
ACTIVATION = "torch.nn.modules.activation."


@dataclass
class Case:
    family: str = "bert"
    files: dict = field(default_factory=dict)  # keys to set in each; None drops a file, ... a key
    change: object = None  # a function of the folder, which runs before `files` are applied
    labels: tuple = ()
    prompt: str | None = None

    def write(self, folder):
        text_model(folder, self.family, labels=self.labels, normalize=False)
        if self.change:
            self.change(folder)
        for name, keys in self.files.items():
            path = folder / name
            if keys is None:
                path.unlink()
            else:
                values = (json.loads(path.read_text()) if path.exists() else {}) | keys
                write_json(path, {key: one for key, one in values.items() if one is not ...})
        return folder


def weights(change):
    """Rewrites the checkpoint, given a function from a name and an array to new ones."""

    def rewrite(folder):
        path = folder / "model.safetensors"
        save_file(dict(change(*item) for item in load_file(path).items()), path)

    return rewrite


def shard(folder):
    arrays = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, key in enumerate(arrays)}
    for name in set(files.values()):
        save_file({key: arrays[key] for key in arrays if files[key] == name}, folder / name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def _old_name(name, array):
    name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    return f"bert.{name}", array


def _add_biases(folder):
    arrays, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in sorted(arrays):
        if name.endswith(".weight") and "tok_embeddings" not in name:
            arrays[name.replace(".weight", ".bias")] = np.float32(rng.random(len(arrays[name])) / 4)
    save_file(arrays, folder / "model.safetensors")


def dense(*activations, bias=True):
    """Adds a Dense module for each activation, and a Normalize."""

    def add(folder):
        write_modules(folder, "Transformer", "Pooling", *["Dense"] * len(activations), "Normalize")
        size, rng = HIDDEN, np.random.default_rng(1)
        for index, name in enumerate(activations, 2):
            path = "torch.nn.modules.linear." if name == "Identity" else ACTIVATION
            settings = {"in_features": size, "out_features": size - 16, "bias": bias}
            settings |= {"activation_function": path + name} if name else {}
            write_json(folder / f"{index}_Dense/config.json", settings)
            shapes = {"weight": (size - 16, size)} | ({"bias": size - 16} if bias else {})
            arrays = {f"linear.{k}": np.float32(rng.random(s) - 0.5) for k, s in shapes.items()}
            save_file(arrays, folder / f"{index}_Dense/model.safetensors")
            size -= 16

    return add


def word_list(folder):
    """Its last two ids are left for added tokens."""
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in VOCABULARY[:-2]))


_ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_LETTERS = list(string.ascii_letters + string.digits + ".")


def _other_vocabulary(folder, model, pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(_ANGLED)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / TOKENIZER, {"pad_token": "<pad>"})


def _byte_pairs(folder):
    merges = [("Ġ", "c"), ("a", "t"), ("Ġc", "at"), ("t", "h"), ("th", "e")]
    words = [*_ANGLED, "Ġ", *_LETTERS, *map("".join, merges)]
    model = models.BPE({word: index for index, word in enumerate(words)}, merges)
    _other_vocabulary(folder, model, pre_tokenizers.ByteLevel(add_prefix_space=False))


def _unigram(folder):
    words = [*_ANGLED, "▁", "▁the", "▁cat", "at", *_LETTERS]
    model = models.Unigram([(word, -1 - index / 7) for index, word in enumerate(words)], 3)
    _other_vocabulary(folder, model, pre_tokenizers.Metaspace(), normalizers.NFKD())


def _angled_pieces(folder):
    words = [*_ANGLED, "[UNK]", *VOCABULARY[6:]]
    model = models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]")
    _other_vocabulary(folder, model, pre_tokenizers.BertPreTokenizer())


_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]
_FLAGS = ["lasttoken", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"]
_XLM = {CONFIG: {"model_type": "xlm-roberta"}}
_GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
_LAST = len(VOCABULARY) - 1
_ADDED = {
    _LAST - 1: {"content": "zebra", "special": False, "normalized": True},
    _LAST: {"content": "[X]", "special": True, "normalized": False},
}
_ROPE = {
    kind: {"rope_type": "default", "rope_theta": base}
    for kind, base in (("full_attention", 50.0), ("sliding_attention", 7.0))
}
_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)

CASES = {
    **{family: Case(family) for family in FAMILIES},
    **{f"{family} classifier": Case(family, labels=LABELS) for family in FAMILIES},
    **{f"{family} reranker": Case(family, labels=("score",)) for family in FAMILIES},
    **{
        f"{family} epsilon": Case(family, {CONFIG: {"layer_norm_eps": 0.01, "norm_eps": 0.02}})
        for family in ("bert", "distilbert", "modernbert")
    },
    **{name: Case(files={CONFIG: {"hidden_act": name}}) for name in ("gelu_new", "relu")},
    "other padding": Case(
        "roberta", {CONFIG: {"pad_token_id": 0}, ENCODER: {"max_seq_length": 99}}
    ),
    "old rotary keys": Case(
        "modernbert",
        {CONFIG: {"global_rope_theta": 50, "local_rope_theta": 7.0, "local_attention": 5}},
    ),
    "new rotary keys": Case(
        "modernbert", {CONFIG: {"rope_parameters": _ROPE, "layer_types": list(_ROPE)[::-1]}}
    ),
    "all global": Case("modernbert", {CONFIG: {"global_attn_every_n_layers": 1}}),
    "modernbert biases": Case(
        "modernbert", {CONFIG: _BIASES | {"classifier_pooling": "cls"}}, _add_biases, LABELS
    ),
    # Heads
    **{
        problem: Case(files={CONFIG: {"problem_type": problem}}, labels=LABELS)
        for problem in ("multi_label_classification", "regression")
    },
    "own activation": Case(
        files={CONFIG: {"sbert_ce_default_activation_function": ACTIVATION + "Sigmoid"}},
        labels=LABELS,
    ),
    "no token types": Case(files={TOKENIZER: _GENERIC}, labels=("score",)),
    "named token types": Case(
        files={TOKENIZER: _GENERIC | {"model_input_names": _INPUTS}},
        labels=("score",),
    ),
    "reranker prompt": Case(
        files={SETTINGS: PROMPTS | {"model_type": "CrossEncoder", "default_prompt_name": "query"}}
        | {ENCODER: {"transformer_task": "sequence-classification"}},
        change=lambda folder: write_modules(folder, "Transformer"),
        labels=("score",),
    ),
    # Modules
    "no modules": Case(files={"modules.json": None, POOLING: {"pooling_mode": "cls"}}),
    "cls": Case(files={POOLING: {"pooling_mode": "cls"}}),
    "pooling list": Case(files={POOLING: {"pooling_mode": _MODES[::-1]}}),
    "pooling flags": Case(
        files={POOLING: {"pooling_mode": ...} | {f"pooling_mode_{one}": True for one in _FLAGS}}
    ),
    "default prompt": Case(files={SETTINGS: PROMPTS | {"default_prompt_name": "passage"}}),
    "null prompt": Case(
        files={SETTINGS: PROMPTS | {"default_prompt_name": "query"}}, prompt="none"
    ),
    "pooling without prompt": Case(
        files={SETTINGS: PROMPTS, POOLING: {"pooling_mode": _MODES, "include_prompt": False}},
        prompt="query",
    ),
    "dense": Case(change=dense(None, "GELU", "Sigmoid")),
    "dense without bias": Case(change=dense("ReLU", "Identity", bias=False)),
    "max_seq_length": Case(files={ENCODER: {"max_seq_length": 20}, TOKENIZER: {"max_len": 9}}),
    "model_max_length": Case(files={TOKENIZER: {"model_max_length": 21}}),
    "max_len": Case(files={TOKENIZER: {"max_len": 22}}),
    "no real limit": Case(files={TOKENIZER: {"model_max_length": int(1e30)}}),
    # Weights
    "shards": Case(change=shard),
    "float16": Case(change=weights(lambda name, array: (name, np.float16(array)))),
    "bfloat16": Case(change=weights(lambda name, array: (name, array.astype(ml_dtypes.bfloat16)))),
    "old names": Case(change=weights(_old_name)),
    # Tokenizers
    "cased": Case(files={TOKENIZER: {"do_lower_case": False, "tokenize_chinese_chars": False}}),
    "accents": Case(files={TOKENIZER: {"strip_accents": False}}),
    "class over file": Case(files={"tokenizer.json": {"normalizer": None}}),
    "file over settings": Case(files={TOKENIZER: _GENERIC | {"do_lower_case": False}}),
    "module lowercases": Case("roberta", {ENCODER: {"do_lower_case": True}}, _byte_pairs),
    "word list": Case(change=word_list),
    "listed tokens": Case(files={TOKENIZER: {"added_tokens_decoder": _ADDED}}, change=word_list),
    "older token files": Case(
        files={"added_tokens.json": {"zebra": _LAST - 1, "[X]": _LAST}}
        | {"special_tokens_map.json": {"cls_token": "cat", "additional_special_tokens": ["[X]"]}},
        change=word_list,
    ),
    "byte pairs": Case("roberta", {}, _byte_pairs, LABELS),
    "prefix space": Case("roberta", {TOKENIZER: {"add_prefix_space": True}}, _byte_pairs),
    "xlm-roberta": Case("roberta", _XLM, _unigram, LABELS),
    "unigram as it is": Case(files={TOKENIZER: _GENERIC}, change=_unigram),
    "mpnet pieces": Case("mpnet", {}, _angled_pieces, LABELS),
}
# The libraries load these and save them again, and the settings that they write are kept.
RESAVED = ("pooling without prompt", "dense", "module lowercases", "modernbert", "bert reranker")
