"""What would change a model's results, or is not a model, is refused by name."""

import numpy as np
import pytest

from gemmserve import GemmserveError
from tests.engine.importers.hub import cases
from tests.engine.importers.hub.cases import CONFIG, ENCODER, POOLING, SETTINGS, TOKENIZER, Case
from tests.text_models import text_model, write_json, write_modules

DENSE, INDEX = "2_Dense/config.json", "model.safetensors.index.json"


def refusal(engine, source, **options):
    with pytest.raises(GemmserveError) as caught:
        engine.models.put("refused", source, **options)
    assert "refused" not in engine.models.list()
    return caught.value


def check_refused(engine, source, code, *words):
    error = refusal(engine, source)
    assert (error.code, error.field) == (code, "model")
    assert all(word in str(error) for word in words), error


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("bert", CONFIG, "model_type", "deberta-v2"),
        ("bert", CONFIG, "auto_map", {"AutoModel": "code.Model"}),
        ("bert", CONFIG, "quantization_config", {"bits": 4}),
        ("bert", CONFIG, "transformers_weights", "other.safetensors"),
        ("bert", CONFIG, "pruned_heads", {"0": [1]}),
        ("bert", CONFIG, "position_embedding_type", "relative_key"),
        ("bert", CONFIG, "is_decoder", True),
        ("bert", CONFIG, "is_causal", True),
        ("bert", CONFIG, "hidden_act", "mish"),
        ("roberta", CONFIG, "pad_token_id", -1),
        ("modernbert", CONFIG, "rope_scaling", {"rope_type": "yarn"}),
        ("modernbert", CONFIG, "rope_parameters", {"rope_theta": 5}),
        ("modernbert", CONFIG, "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("modernbert", CONFIG, "layer_types", ["full_attention", "chunked_attention"]),
        ("modernbert", CONFIG, "sliding_window", 3),
        ("bert", TOKENIZER, "tokenizer_class", "BertJapaneseTokenizer"),
        ("bert", TOKENIZER, "auto_map", {"AutoTokenizer": ["code.Tokenizer", None]}),
        ("bert", TOKENIZER, "split_special_tokens", True),
        ("bert", TOKENIZER, "truncation_side", "left"),
        ("bert", "tokenizer.json", "truncation", {"direction": "Left"}),
        ("roberta", "tokenizer.json", "model", {"vocab": {}, "merges": [], "dropout": 0.1}),
        ("bert", ENCODER, "transformer_task", "fill-mask"),
        ("bert", ENCODER, "query_length", 32),
        ("bert", ENCODER, "model_args", {"attn_implementation": "eager"}),
        ("bert", SETTINGS, "model_type", "SparseEncoder"),
        ("bert", SETTINGS, "truncate_dim", 16),
        ("bert", POOLING, "pooling_mode", "weightedmean"),
        ("bert", POOLING, "something_new", True),
        ("bert", DENSE, "use_residual", True),
        ("bert", DENSE, "activation_function", "code.Swish"),
        ("bert", DENSE, "module_input_name", "token_embeddings"),
    ],
)
def test_a_setting_is_named_with_its_file(engine, tmp_path, family, file, key, value):
    Case(family, {file: {key: value}}, cases.dense("Tanh")).write(tmp_path)
    check_refused(engine, tmp_path, "unsupported", key, file.rpartition("/")[2])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", ["BertForTokenClassification"]),
        ("sbert_ce_default_activation_function", cases.ACTIVATION + "Tanh"),
    ],
)
def test_other_heads(engine, tmp_path, key, value):
    Case(files={CONFIG: {key: value}}, labels=("score",)).write(tmp_path)
    check_refused(engine, tmp_path, "unsupported", key)


@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        ("StaticEmbedding", "StaticEmbedding"),
        ("Transformer Normalize", "Normalize"),
        ("Transformer Pooling LayerNorm", "LayerNorm"),
        ("Transformer Pooling Normalize Dense", "Normalize"),
    ],
)
def test_other_modules(engine, tmp_path, kinds, named):
    write_modules(text_model(tmp_path), *kinds.split())
    check_refused(engine, tmp_path, "unsupported", f"'{named}'")


def test_code_pickles_and_adapters(engine, tmp_path):
    write_json(text_model(tmp_path / "a") / "modules.json", [{"type": "own.Transformer"}])
    check_refused(engine, tmp_path / "a", "unsupported", "own.Transformer", "remote code")
    (text_model(tmp_path / "b") / "model.safetensors").rename(tmp_path / "b/pytorch_model.bin")
    check_refused(engine, tmp_path / "b", "unsupported", "pickle", "save_pretrained")
    write_json(text_model(tmp_path / "c") / "adapter_config.json", {})
    check_refused(engine, tmp_path / "c", "unsupported", "merge_and_unload")


@pytest.mark.parametrize("path", ["../other", "{}/other", "a/../../other", "a\0"])
def test_no_path_leaves_the_folder(engine, tmp_path, path):
    text_model(tmp_path / "other")
    folder, path = Case(change=cases.shard).write(tmp_path / "model"), path.format(tmp_path)
    write_json(folder / INDEX, {"weight_map": {"a": f"{path}/model.safetensors"}})
    check_refused(engine, folder, "invalid", "outside")
    module = {"type": "sentence_transformers.models.Transformer", "path": path}
    write_json(folder / "modules.json", [module])
    check_refused(engine, folder, "invalid", "outside")


@pytest.mark.parametrize("file", [CONFIG, "modules.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda data: data[: len(data) // 2], ""),
        (lambda data: b"", ""),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.decode("latin-1").encode("utf-16"), ""),
    ],
    ids=["cut", "empty", "pointer", "utf-16"],
)
def test_a_damaged_file_is_named(engine, tmp_path, file, damage, word):
    path = text_model(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    check_refused(engine, tmp_path, "unreadable", file, word)


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [
        (lambda name, array: ("other", array), "invalid", "have no"),
        (lambda name, array: (name, array * np.float32("nan")), "invalid", "NaN"),
        (lambda name, array: (name, np.int8(array)), "unsupported", "unquantized"),
        (lambda name, array: (name, np.array(array[0, 0])), "invalid", "single"),
        (lambda name, array: (name, array[:, 1:].copy()), "invalid", "intermediate.dense"),
    ],
)
def test_damaged_weights(engine, tmp_path, change, code, word):
    target = "encoder.layer.1.intermediate.dense.weight"
    rewrite = cases.weights(lambda *item: change(*item) if item[0] == target else item)
    check_refused(engine, Case(change=rewrite).write(tmp_path), code, word)


def test_a_missing_tokenizer_or_folder(engine, tmp_path):
    Case("roberta", {"tokenizer.json": None}).write(tmp_path)
    check_refused(engine, tmp_path, "unsupported", "tokenizer.json", "save_pretrained")
    check_refused(engine, tmp_path / "1_Pooling/none", "unreadable", "owner/name")
    check_refused(engine, "x" * 5000, "unreadable", "owner/name")
    check_refused(engine, "a\0b", "unreadable", "owner/name")


def test_options_are_checked(engine, tmp_path):
    assert refusal(engine, text_model(tmp_path), precision="int4").field == "precision"
    assert refusal(engine, tmp_path, truncate="yes").field == "truncate"
    assert refusal(engine, b"an ONNX file", precision="int8").field == "precision"
