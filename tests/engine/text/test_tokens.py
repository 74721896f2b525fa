import random
from itertools import product

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from gemmserve import GemmserveError
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.tokens import MOST_CHARACTERS, Tokenizer, Tokens
from tests.text_models import VOCABULARY, WORDS, make_tokenizer


def tokenizer(max_tokens=32, **more):
    card = TextCard(task="embed", dimensions=1, max_tokens=max_tokens, **more)
    return Tokenizer(make_tokenizer().to_str().encode(), card)


def refusal(function, *arguments, **options):
    with pytest.raises(GemmserveError) as caught:
        function(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [8, 9])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(limit, side):
    singles = [" ".join(WORDS[:count]) for count in range(13)]
    texts = [*singles, *product(singles, singles)]
    library = make_tokenizer()
    library.no_padding()
    library.enable_truncation(limit, direction=side)
    found = tokenizer(limit).encode(texts, truncate=True, side=side).split(1)
    for text, ours, theirs in zip(texts, found, library.encode_batch(texts), strict=True):
        assert (ours.tokens.tolist(), ours.types.tolist()) == (theirs.ids, theirs.type_ids), text


PIECES = [
    *WORDS,
    *WORDS,
    "",
    "",
    "\n",
    "\t",
    ".",
    "'s",
    "é",
    "e\u0301",
    "\u0301",
    "中",
    "[MASK]",
    "z" * 30,
]


def long_text(rng):
    pieces = rng.choices(PIECES, k=rng.choice([3, 30, 60, 200]))
    return "".join(piece + " " * rng.choice([0, 1, 1, 1, 3]) for piece in pieces)


def trained(pre_tokenizer, normalizer=None, added=()):
    """Its tokens span whatever its pre-tokenizer does not split."""
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer, library.normalizer = pre_tokenizer, normalizer
    texts = [long_text(random.Random(seed)) for seed in range(6)]
    library.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=150, show_progress=False))
    library.add_tokens([AddedToken("[MASK]", lstrip=True), "  ", *added])
    library.post_processor = make_tokenizer().post_processor
    return library


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
SENTENCEPIECE = pre_tokenizers.Sequence(
    [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
)
LIBRARIES = {
    "bert": (True, make_tokenizer),
    "roberta": (True, lambda: trained(BYTES)),
    "modernbert": (True, lambda: trained(pre_tokenizers.ByteLevel(), normalizers.NFC())),
    "xlm-r": (True, lambda: trained(SENTENCEPIECE)),
    "no splitting": (False, lambda: trained(None)),
    "no pattern": (False, lambda: trained(pre_tokenizers.ByteLevel(use_regex=False))),
    "joined words": (False, lambda: trained(BYTES, normalizers.Replace("t ", ""))),
    "a token of two words": (False, lambda: trained(BYTES, added=["the cat"])),
    "a token and its space": (False, lambda: trained(BYTES, added=[AddedToken("a", rstrip=True)])),
    "a token that looks back": (
        False,
        lambda: trained(BYTES, added=[AddedToken(" cat", single_word=True)]),
    ),
}


@pytest.mark.parametrize("kind", LIBRARIES)
def test_a_long_text_is_tokenized_only_in_part_where_that_changes_no_token(kind):
    (shortens, make), rng = LIBRARIES[kind], random.Random(0)
    card = TextCard(task="embed", dimensions=1, max_tokens=9)
    ours, whole = (Tokenizer(definition, card) for definition in [make().to_str().encode()] * 2)
    whole._can_shorten = False
    sparse = "a" + " " * 150 + "cat" + " a" * 99 + " " * 150 + "dog"  # its ends have few tokens
    texts = [sparse, *(long_text(rng) for _ in range(11))]
    texts += list(zip(texts, reversed(texts), strict=True))
    for side in "right", "left":
        found, expected = (one.encode(texts, truncate=True, side=side) for one in (ours, whole))
        assert all(map(np.array_equal, found, expected))
        pieces, wholes = ([*map(len, one._encodings(texts, "", side))] for one in (ours, whole))
        assert sum(pieces[:12]) < sum(wholes[:12]) / 2 if shortens else pieces == wholes


def test_the_padding_and_truncation_of_the_file_are_off():
    assert tokenizer().encode(["", "a " * 30]).lengths.tolist() == [2, 32]


def test_a_long_text_is_refused_unless_the_request_or_the_model_says_to_cut_it():
    texts = ["a", "a " * 31]
    for ours, options in (tokenizer(), {}), (tokenizer(truncate=True), {"truncate": False}):
        error = refusal(ours.encode, texts, "input", first_index=10, **options)
        assert (error.code, error.field) == ("too_large", "input.11")
        assert "33" in str(error) and "truncate" in str(error)
    assert tokenizer(truncate=True).encode(texts).lengths.tolist() == [3, 32]


@pytest.mark.parametrize(
    ("text", "code", "word"),
    [
        ("a\ud83d", "invalid", "surrogate"),
        (("a", "\udc00"), "invalid", "surrogate"),
        (None, "invalid", "string"),
        (("a",), "invalid", "string"),
        (("a", "b", "c"), "invalid", "string"),
        ("a" * (MOST_CHARACTERS + 1), "too_large", "split"),
    ],
    ids=range(6),
)
def test_what_cannot_be_tokenized_is_named(text, code, word):
    error = refusal(tokenizer().encode, ["a", text], truncate=True)
    assert (error.code, error.field) == (code, "texts.1") and word in str(error)


def test_positions_start_anew_with_each_text_and_pass_over_the_padding_token():
    texts = ["a [PAD] cat", ""]
    assert tokenizer().encode(texts).positions.tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert tokenizer(padding_token=1).encode(texts).positions.tolist() == [2, 3, 1, 4, 5, 2, 3]


def test_prompts():
    ours = tokenizer(prompts={"query": "query: ", "none": ""}, default_prompt="query")
    tokens = ours.encode(["cat"], prompt=ours.prompt(None))
    assert [VOCABULARY[one] for one in tokens.tokens] == ["[CLS]", "query", ":", "cat", "[SEP]"]
    assert tokens.skipped.tolist() == [3]
    assert ours.prompt("none") == ""
    error = refusal(ours.prompt, "querry")
    assert error.field == "prompt_name" and "mean query" in str(error)


def test_runs_hold_whole_texts_and_join_again():
    tokens = tokenizer().encode(["a", "a", "a " * 9, "", "a"])
    runs = list(tokens.split(6))
    assert [run.lengths.tolist() for run in runs] == [[3, 3], [11], [2, 3]]
    assert all(map(np.array_equal, Tokens.joined(runs), tokens))


def test_more_texts_than_the_library_gets_at_once_keep_their_order():
    texts = [word + " " * 50_000 for word in WORDS]
    assert [VOCABULARY[one] for one in tokenizer().encode(texts).tokens[1::3]] == WORDS
