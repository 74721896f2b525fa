"""From texts to the inputs of a model: tokens that lie end to end, with no padding."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tokenizers

from gemmserve.engine.errors import GemmserveError, invalid, shorten, suggest
from gemmserve.engine.graph.refusals import unsupported
from gemmserve.engine.text.card import TextCard
from gemmserve.engine.text.shortening import Side, can_shorten, shortened
from gemmserve.kernels.buffers import INT32, Array

if TYPE_CHECKING:
    from tokenizers import Encoding

Text = str | tuple[str, str]

MOST_CHARACTERS = 1_000_000  # of one text
_CHARACTERS_AT_ONCE = 1 << 18  # the library holds some 100 bytes for each token until we are done
_CHARACTERS_PER_TOKEN = 8  # more than most texts have, so that the first cut leaves enough


class Tokens(NamedTuple):
    """A model's inputs, by these names. All are int32."""

    # For each token
    tokens: Array
    positions: Array
    types: Array
    # For each text
    lengths: Array
    skipped: Array  # the tokens of its prompt, which some models leave out of the pooling

    @classmethod
    def joined(cls, parts: Sequence[Tokens]) -> Tokens:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def split(self, most_tokens: int) -> Iterator[Tokens]:
        """Runs of whole texts, each within the limit unless it is a single text."""
        ends, first, start = np.cumsum(self.lengths), 0, 0
        while first < len(ends):
            last = max(int(np.searchsorted(ends, start + most_tokens, "right")), first + 1)
            by_token, by_text = slice(start, ends[last - 1]), slice(first, last)
            yield Tokens(*(a[by_token] for a in self[:3]), *(a[by_text] for a in self[3:]))
            first, start = last, ends[last - 1]


class Tokenizer:
    """Any number of threads may share one."""

    def __init__(self, definition: bytes, card: TextCard) -> None:
        """`definition` is the text of a tokenizer.json."""
        with _library_faults():
            self._library = tokenizers.Tokenizer.from_buffer(definition)
        if getattr(self._library.model, "dropout", None):
            raise unsupported(
                "the model's tokenizer.json has a dropout, which is random; remove it"
            )
        self._library.no_padding()
        self._library.no_truncation()
        self._card = card
        first = 0 if card.padding_token is None else card.padding_token + 1
        self._usual_positions = array("i", range(first, first + card.max_tokens))

    def largest_ids(self) -> tuple[int, int]:
        """Of the tokens that it can give, and of their types."""
        with _library_faults():
            unknown = "\N{LINEAR B SYLLABLE B008 A}"  # to try the token for what it does not know
            samples = self._library.encode_batch([unknown, (unknown, unknown)])
        ids = chain(self._library.get_vocab().values(), *(one.ids for one in samples))
        types = chain(*(one.type_ids for one in samples))
        return max(ids, default=0), max(types, default=0)

    def prompt(self, name: str | None) -> str:
        """The prompt of this name, or by default the model's own."""
        prompts = self._card.prompts
        if name is not None and name not in prompts:
            cure = suggest(name, prompts) if prompts else "put the prompt before each text instead"
            raise invalid("prompt_name", f"is not one of the model's prompts; {cure}")
        return prompts.get(name or self._card.default_prompt or "", "")

    def encode(
        self,
        texts: Sequence[Text],
        field: str = "texts",
        *,
        prompt: str = "",
        truncate: bool | None = None,
        side: Side = "right",
        first_index: int = 0,
    ) -> Tokens:
        """Errors name a text as `field` and its index, counted from `first_index`."""
        check_texts(texts, field, first_index)
        truncate = self._card.truncate if truncate is None else truncate
        card, lengths = self._card, []
        ids, positions, types = array("i"), array("i"), array("i")  # quicker to grow than NumPy's
        encodings = self._encodings(texts, prompt, side if truncate else None)
        for index, encoding in enumerate(encodings, first_index):
            own_ids, own_types = encoding.ids, encoding.type_ids
            if len(own_ids) > card.max_tokens:
                if not truncate:
                    raise self._too_long(f"{field}.{index}", encoding)
                kept = self._kept(encoding, side)
                own_ids, own_types = ([one[i] for i in kept] for one in (own_ids, own_types))
            if not 0 < len(own_ids) <= card.max_tokens:
                raise invalid(f"{field}.{index}", "gives no tokens that this model can run")
            ids.fromlist(own_ids)
            positions.extend(self._positions(own_ids))
            if card.token_types:
                types.fromlist(own_types)
            lengths.append(len(own_ids))
        types = types or array("i", [0]) * len(ids)
        prompt_length = self._prompt_length(prompt)
        skipped = [min(prompt_length, length - 1) for length in lengths]
        by_token = (np.frombuffer(one, INT32) for one in (ids, positions, types))
        return Tokens(*by_token, *(np.array(one, INT32) for one in (lengths, skipped)))

    def tokenize(self, text: str, special: bool = True) -> Encoding:
        """Each token with its text and its offsets, however many there are."""
        with _library_faults():
            return self._library.encode(text, add_special_tokens=special)

    def _encodings(
        self, texts: Sequence[Text], prompt: str, cut: Side | None
    ) -> Iterator[Encoding]:
        """With `cut`, they may lack tokens on that side, but none that `_kept` would keep."""
        for group in _groups(texts, prompt):
            if cut:
                size = _CHARACTERS_PER_TOKEN * self._card.max_tokens
                yield from self._encode_shortened(group, cut, size)
            else:
                yield from self._encode_whole(group)

    def _encode_whole(self, texts: list[Text]) -> list[Encoding]:
        with _library_faults():
            return list(self._library.encode_batch_fast(texts))

    def _encode_shortened(self, texts: list[Text], side: Side, size: int) -> list[Encoding]:
        """Tries a piece of each long text, and a larger one where that has too few tokens."""
        pieces = [_shortened(text, side, size) for text in texts]
        if pieces == texts or not self._can_shorten:
            return self._encode_whole(texts)
        encodings = self._encode_whole(pieces)
        again = [
            index
            for index, encoding in enumerate(encodings)
            if pieces[index] != texts[index] and not self._has_enough(encoding)
        ]
        larger = self._encode_shortened([texts[index] for index in again], side, 4 * size)
        for index, encoding in zip(again, larger, strict=True):
            encodings[index] = encoding
        return encodings

    @cached_property
    def _can_shorten(self) -> bool:
        with _library_faults():
            return can_shorten(self._library)

    def _has_enough(self, encoding: Encoding) -> bool:
        """Whether the piece is past the limit by itself, and in a pair is the longer text."""
        count = encoding.sequence_ids.count(encoding.n_sequences - 1)
        return bool(count > max(self._card.max_tokens, len(encoding) - count))

    def _kept(self, encoding: Encoding, side: Side) -> list[int]:
        """Special tokens stay. Of a pair, the longer text is cut first."""
        excess = len(encoding) - self._card.max_tokens
        owners = np.array([-1 if one is None else one for one in encoding.sequence_ids])
        shorter, longer = sorted((np.flatnonzero(owners == part) for part in (0, 1)), key=len)
        room = max(len(shorter) + len(longer) - excess, 0)
        share = min(len(shorter), room // 2)
        kept = owners < 0
        for places, count in (shorter, share), (longer, room - share):
            kept[places[:count] if side == "right" else places[len(places) - count :]] = True
        return list(np.flatnonzero(kept).tolist())

    def _positions(self, ids: list[int]) -> Iterable[int]:
        padding = self._card.padding_token
        if padding is None or padding not in ids:
            return self._usual_positions[: len(ids)]
        usual = iter(self._usual_positions)
        return [padding if one == padding else next(usual) for one in ids]

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, but not the one that would end it."""
        special = self.tokenize(prompt).special_tokens_mask if prompt else []
        return len(special) - sum(special[-1:])

    def _too_long(self, field: str, encoding: Encoding) -> GemmserveError:
        count = f"{len(encoding)} tokens"
        if encoding.n_sequences > 1:
            count += f" as a pair, {encoding.sequence_ids.count(0)} in its query or first text"
        complaint = f"has {count}, but the model takes {self._card.max_tokens}"
        cure = "split it, or set truncate, or push the model with --truncate"
        return invalid(field, f"{complaint}; {cure}", "too_large")


def check_texts(texts: Sequence[Text], field: str = "texts", first_index: int = 0) -> None:
    """Refuses quickly what the tokenizer could not take, or would take long over."""
    if not texts:
        raise invalid(field, "must hold at least one text")
    for index, text in enumerate(texts, first_index):
        parts = _parts(text)
        if len(parts) != 1 + isinstance(text, tuple) or not all(
            isinstance(part, str) for part in parts
        ):
            raise invalid(f"{field}.{index}", "must be a string")
        for part in parts:
            if len(part) > MOST_CHARACTERS:
                complaint = f"has {len(part)} characters, over the limit of {MOST_CHARACTERS}"
                raise invalid(f"{field}.{index}", f"{complaint}; split it", "too_large")
            try:
                part.encode()
            except UnicodeEncodeError as error:
                complaint = f"has half of a surrogate pair at character {error.start}"
                cure = "decode it as UTF-8, and do not cut it within an emoji"
                raise invalid(f"{field}.{index}", f"{complaint}; {cure}") from None


@contextmanager
def _library_faults() -> Iterator[None]:
    """For a faulty definition, the library raises a bare Exception, or panics, which is none."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        message = f"the model's tokenizer.json does not work: {shorten(str(error))}"
        raise GemmserveError(message, "unreadable", "model") from None


def _groups(texts: Sequence[Text], prompt: str) -> Iterator[list[Text]]:
    """The texts with their prompt, as many at a time as the library should get."""
    group: list[Text] = []
    size = 0
    for text in texts:
        group.append(prompt + text if isinstance(text, str) else (prompt + text[0], text[1]))
        size += len(prompt) + sum(map(len, _parts(text)))
        if size > _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def _shortened(text: Text, side: Side, size: int) -> Text:
    """The first of a pair stays whole, since its length decides how much the second may keep."""
    if isinstance(text, str):
        return shortened(text, side, size)
    return text[0], shortened(text[1], side, size)


def _parts(text: Text) -> tuple[str, ...]:
    return text if isinstance(text, tuple) else (text,)
