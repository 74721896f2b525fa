"""What `embed`, `rerank` and `classify` mean, which model they use, and what they refuse."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemmserve import Engine, GemmserveError, Prediction, Ranked
from gemmserve.engine.api import text_model as face
from gemmserve.engine.api.text_model import TextOptions
from gemmserve.engine.importers import bundles
from gemmserve.engine.text import requests
from gemmserve.engine.text.tokens import MOST_CHARACTERS, Tokenizer
from tests.serving import wait_until
from tests.sharing import scaling_model
from tests.text_digests import bundle, sentences
from tests.text_models import HIDDEN, MAX_TOKENS, text_model

SECRET = "swordfish"
LONG = sentences([200])[0]
TEXTS = sentences([3, 9, 1, 20])


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    prompts = {"prompts": {"q": "query: ", "p": "passage: "}, "default_prompt_name": "p"}
    with Engine(devices="cpu", threads=1) as engine:
        engine.models.put("embedder", bundle("bert-embed-int8"))
        engine.models.put("reranker", bundle("bert-rerank-float32"))
        engine.models.put("classifier", bundle("distilbert-classify-float32"))
        engine.models.put("onnx", scaling_model(2))
        folder = text_model(tmp_path_factory.mktemp("model"), **prompts)
        engine.models.put("prompted", folder, precision="int8", truncate=True)
        yield engine


def refusal(call, *arguments, **options):
    with pytest.raises(GemmserveError) as raised:
        call(*arguments, **options)
    return raised.value


def test_dimensions_are_cut_before_normalizing(own):
    raw = own.embed("embedder", TEXTS, normalize=False)
    assert (raw.dtype, raw.shape) == (np.float32, (4, HIDDEN))
    for width in HIDDEN, 5:
        cut = raw[:, :width]
        assert_array_equal(own.embed("embedder", TEXTS, dimensions=width, normalize=False), cut)
        unit = cut / np.linalg.norm(cut, axis=1, keepdims=True)
        assert_allclose(own.embed("embedder", TEXTS, dimensions=width), unit, atol=1e-6)


def test_texts_may_be_one_or_none_or_any_iterable(own):
    rows = own.embed("embedder", TEXTS)
    assert_array_equal(own.embed("embedder", TEXTS[1]), rows[1])
    for texts in iter(TEXTS), tuple(TEXTS), np.array(TEXTS):
        assert_array_equal(own.embed("embedder", texts), rows)
    assert own.embed("embedder", [], dimensions=3).shape == (0, 3)
    assert own.rerank("reranker", "a", []) == own.classify("classifier", []) == []


def test_a_prompt_goes_before_each_text(own):
    for name, prompt in (None, "passage: "), ("q", "query: "):
        written = own.embed("embedder", [prompt + text for text in TEXTS])
        assert_array_equal(own.embed("prompted", TEXTS, prompt_name=name), written)


def test_a_long_text_is_cut_only_when_that_is_asked(own):
    error = refusal(own.embed, "embedder", ["a", LONG])
    assert (error.code, error.field) == ("too_large", "texts.1")
    assert "202" in str(error) and "truncate" in str(error)
    words, room = LONG.split(), MAX_TOKENS - 2
    for side, kept in ("right", words[:room]), ("left", words[-room:]):
        cut = own.embed("embedder", LONG, truncate=True, truncation_direction=side)
        assert_array_equal(cut, own.embed("embedder", " ".join(kept)))
    assert own.embed("prompted", LONG).shape == (HIDDEN,)
    assert refusal(own.embed, "prompted", LONG, truncate=False).code == "too_large"


def test_a_pair_that_is_too_long_tells_how_much_of_it_is_the_query(own):
    assert "200 in its query" in str(refusal(own.rerank, "reranker", LONG, ["a"]))
    assert " 1 in its query" in str(refusal(own.rerank, "reranker", "a", [LONG]))


def test_reranking_sorts_the_scores_of_pairs(own):
    ranked = own.rerank("reranker", "a cat", [*TEXTS, TEXTS[0]])
    scores = [one.score for one in ranked]
    assert isinstance(ranked[0], Ranked) and scores == sorted(scores, reverse=True)
    order = [one.index for one in ranked]
    assert order.index(4) == order.index(0) + 1
    assert own.rerank("reranker", "a cat", [*TEXTS, TEXTS[0]], top_k=2) == ranked[:2]
    raw = sorted(own.rerank("reranker", "a cat", TEXTS, raw_scores=True))
    by_index = [one.score for one in sorted(ranked)][:4]
    assert_allclose(by_index, [1 / (1 + np.exp(-one.score)) for one in raw], atol=1e-6)
    pairs = own.classify("reranker", [["a cat", text] for text in TEXTS])
    assert pairs == [[Prediction("relevant", score)] for score in by_index]


def test_classifying_gives_every_label_best_first(own):
    raw = own.classify("classifier", TEXTS, raw_scores=True)
    for logits, row in zip(raw, own.classify("classifier", TEXTS), strict=True):
        assert sorted(one.label for one in row) == ["bad", "fair", "good"]
        assert [one.label for one in logits] == [one.label for one in row]
        powers = np.sort(np.exp([one.score for one in logits]))[::-1]
        assert_allclose([one.score for one in row], powers / powers.sum(), atol=1e-5)


def test_similarity_and_tokens(own):
    model = own._core.texts.find("prompted", "embed")
    work = model.similarity("a cat", TEXTS, TextOptions())
    expected = own.embed("prompted", TEXTS) @ own.embed("prompted", "a cat")
    assert_allclose(own._finish(work), expected, atol=1e-6)
    assert work.job.tokens == 2 + 33 + 5 * 4
    [(text, encoding)] = model.tokenize(["Cat"], prompt_name="q")
    assert (text, encoding.tokens) == ("query: Cat", ["[CLS]", "query", ":", "cat", "[SEP]"])
    assert refusal(model.similarity, LONG, TEXTS, TextOptions(truncate=False)).field == "source"


def test_a_call_of_many_requests_numbers_its_texts_throughout(own, monkeypatch):
    texts = sentences(range(11))

    def everything():
        vectors = own.embed("embedder", texts).tobytes()
        return vectors, own.rerank("reranker", "a", texts), own.classify("classifier", texts)

    whole = everything()
    monkeypatch.setattr(requests, "MOST_TEXTS", 3)
    assert [first for first, _ in requests.in_requests(texts)] == [0, 3, 6, 9]
    assert everything() == whole
    assert refusal(own.embed, "embedder", [*texts, LONG]).field == "texts.11"
    assert refusal(own.rerank, "reranker", "a", [*texts, 5]).field == "texts.11"


@pytest.mark.parametrize(
    ("method", "arguments", "options", "field"),
    [
        ("embed", [[SECRET, None]], {}, "texts.1"),
        ("embed", [[(SECRET, SECRET)]], {}, "texts.0"),
        ("embed", [[[1, 2]]], {}, "texts.0"),
        ("embed", [f"{SECRET}\ud83d"], {}, "texts.0"),
        ("embed", [f"{SECRET} " * 99], {}, "texts.0"),
        ("embed", [SECRET.encode()], {}, "texts"),
        ("embed", [{SECRET}], {}, "texts"),
        *(("embed", [SECRET], {"dimensions": n}, "dimensions") for n in (0, 65, 1.0, True)),
        ("embed", [SECRET], {"normalize": "no"}, "normalize"),
        ("embed", [SECRET], {"truncate": "no"}, "truncate"),
        ("embed", [SECRET], {"truncation_direction": "up"}, "truncation_direction"),
        ("embed", [SECRET], {"prompt_name": SECRET}, "prompt_name"),
        ("embed", [SECRET], {"device": "gpu"}, "device"),
        ("rerank", [[SECRET], ["a"]], {}, "query"),
        ("rerank", [f"{SECRET}\ud83d", ["a"]], {}, "query"),
        ("rerank", [SECRET, ["a"]], {"top_k": 0}, "top_k"),
        ("rerank", [SECRET, ["a"]], {"raw_scores": "no"}, "raw_scores"),
        *(("classify", [["a", bad]], {}, "texts.1") for bad in ([SECRET], ["a"] * 3, ["a", 1], 1)),
    ],
)
def test_a_refusal_names_the_field_and_not_the_text(own, method, arguments, options, field):
    model = {"embed": "embedder", "rerank": "reranker", "classify": "classifier"}[method]
    error = refusal(getattr(own, method), model, *arguments, **options)
    assert error.field == field and str(error).startswith(field) and SECRET not in str(error)


@pytest.mark.parametrize(
    ("texts", "field", "word"),
    [
        (["a" * 30_000_000], "texts.0", "characters"),
        (["a" * 500_000] * 20, "texts", "characters"),
        (["a"] * 2049, "texts", "2048"),
    ],
)
def test_too_much_is_refused_before_it_is_tokenized(own, monkeypatch, texts, field, word):
    monkeypatch.setattr(Tokenizer, "_encodings", None)
    embed = own._core.texts.find("embedder", "embed").embed
    error = refusal(embed, texts, TextOptions(truncate=True))
    assert (error.code, error.field) == ("too_large", field) and word in str(error)


def test_pairs_whose_texts_are_each_within_the_limit_count_in_full(own, monkeypatch):
    monkeypatch.setattr(Tokenizer, "_encodings", None)
    model, options = own._core.texts.find("reranker", None), TextOptions(truncate=True)
    longest = "a" * MOST_CHARACTERS
    for error in (
        refusal(model.rerank, longest, ["a"] * 9, options),
        refusal(model.classify, [(longest, longest)] * 5, options),
    ):
        assert (error.code, error.field) == ("too_large", "texts") and "characters" in str(error)


def test_a_request_has_a_limit_of_tokens(own, monkeypatch):
    monkeypatch.setattr(face, "MOST_REQUEST_TOKENS", 40)
    error = refusal(own.embed, "embedder", TEXTS)
    assert (error.code, error.field) == ("too_large", "texts") and "41 tokens" in str(error)


def test_nothing_large_of_a_request_is_kept(own):
    assert refusal(own.embed, " " * 10_000 + "embedder", "a", device="x" * 10_000).field == "device"
    texts = own._core.texts
    keys = [*texts._found, *texts.find("embedder", "embed").plans._sized]
    assert max(len(str(key)) for key in keys) < 200


def test_a_hub_id_is_not_taken_for_a_member_of_a_group(own):
    error = refusal(own.models.describe, "acme/tiny")
    assert error.field == "name" and "hub id" in str(error)


def test_the_wrong_kind_of_model_names_the_cure(own):
    assert "infer" in str(refusal(own.embed, "onnx", "a"))
    assert "rerank" in str(refusal(own.embed, "reranker", "a"))
    assert "classify" in str(refusal(own.rerank, "classifier", "a", ["b"]))
    assert "embed" in str(refusal(own.infer, "embedder", {"x": [1]}))


def test_a_model_may_be_left_out_if_only_one_fits(own):
    assert own.rerank(None, "a", TEXTS) == own.rerank("reranker", "a", TEXTS)
    assert own.classify(None, TEXTS) == own.classify("classifier", TEXTS)
    error = refusal(own.embed, None, "a")
    assert error.code == "missing_field" and "embedder, prompted" in str(error)


@pytest.mark.parametrize("name", ["text-embedding-3-small", "some/embedder", "", "embedder/x"])
def test_an_unknown_name_lists_the_known_ones(own, name):
    error = refusal(own.rerank, name, "a", ["b"])
    assert (error.code, error.field) == ("not_found", "model") and "reranker" in str(error)


def pushed_from(source, case):
    members = bundles.unpack(bundle(case))
    card = json.loads(members["card.json"].tobytes()) | {"source": source, "revision": "abc"}
    members["card.json"] = np.frombuffer(json.dumps(card).encode(), np.uint8)
    return b"".join(bundles.pack(members))


def test_names_pins_and_sources_follow_the_store():
    with Engine(devices="cpu", threads=1, store_refresh=1000) as engine:
        assert "push" in str(refusal(engine.embed, None, "a"))
        digest = engine.models.put("one", pushed_from("Owner/Model", "bert-embed-int8"))
        vector = engine.embed("one", "a")
        for name in None, f"one@{digest}", "owner/model", "Owner/Model@abc":
            assert_array_equal(engine.embed(name, "a"), vector)
        assert refusal(engine.embed, "Owner/Model@abd", "a").code == "not_found"
        engine.models.put("two", pushed_from("Owner/Model", "bert-embed-float32"))
        for name in None, "owner/model":
            assert "one, two" in str(refusal(engine.embed, name, "a"))
        engine.models.put("one", bundle("mpnet-embed-int8"))
        assert_array_equal(engine.embed(f"one@{digest}", "a"), vector)
        assert_array_equal(engine.embed("owner/model", "a"), engine.embed("two", "a"))
        engine.models.delete("two")
        assert refusal(engine.embed, "owner/model", "a").code == "not_found"


def test_a_model_that_was_found_serves_while_the_store_is_down(shared):
    with Engine(devices="cpu", threads=1, store=shared.location, store_refresh=0.01) as engine:
        engine.models.put("one", bundle("bert-embed-int8"))
        vector = engine.embed(None, "a")
        with shared.outage():
            wait_until(lambda: engine._core.texts.known(None, "embed") is None)
            for name in None, "one":
                assert_array_equal(engine.embed(name, "a"), vector)


def test_a_description_has_the_card_and_the_kernels(own):
    info = own.models.describe("embedder")
    card = info.text
    assert (card.task, card.dimensions, card.max_tokens) == ("embed", HIDDEN, MAX_TOKENS)
    assert card.precision == "int8" and 0.99 < card.fidelity.worst_cosine < 1
    assert info.device == "cpu" and "IntegerAttention" in {step.step for step in info.steps}
    assert own.models.describe("onnx").text is None
