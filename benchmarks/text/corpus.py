"""Real texts that need no data set: Python's language reference, and Django's messages.

Django's translators wrote those in other languages.
"""

from __future__ import annotations

import gettext
import random
import re
from importlib.resources import files
from pydoc_data.topics import topics

_LANGUAGES = ("de", "fr", "es", "ru", "tr", "ar", "he", "hi", "zh_Hans", "ja", "ko", "th")


def paragraphs() -> list[str]:
    """Of prose, in the reference's own order."""
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(one for one in found if re.fullmatch(r"[A-Z].{60,}\.", one)))


def _messages(language: str) -> dict[str, str]:
    path = files("django") / "conf" / "locale" / language / "LC_MESSAGES" / "django.mo"
    with path.open("rb") as file:
        catalog = vars(gettext.GNUTranslations(file))["_catalog"]
    return {key: text for key, text in sorted(catalog.items(), key=str) if key and type(key) is str}


def texts() -> list[str]:
    """About 300, from one word to more than any model takes. Nearly a third are not English."""
    rng, prose = random.Random(0), paragraphs()
    words = sorted({word for one in prose for word in re.findall(r"\b[a-z]{3,}\b", one)})
    sentences = [one.partition(". ")[0] for one in prose]
    chosen = [*rng.sample(words, 30), *rng.sample(sentences, 70), *rng.sample(prose, 50)]
    chosen += rng.sample(sorted(_messages("de")), 40)  # everyday English
    for language in _LANGUAGES:
        messages = sorted(set(_messages(language).values()), key=lambda one: (len(one), one))
        chosen += [*rng.sample(messages, 5), *rng.sample(messages[-40:], 2)]
        chosen.append(" ".join(messages[-6:]))
    for count in (3, 3, 4, 4, 5, 6, 8, 10, 12, 200):
        start = rng.randrange(len(prose) - count)
        chosen.append(" ".join(prose[start : start + count]))
    return chosen


def pairs() -> list[tuple[str, str]]:
    """Each text with a query: a few of its own words, or of another's."""
    rng, passages = random.Random(1), texts()
    result = []
    for passage in passages:
        words = rng.choice([passage, passage, rng.choice(passages)]).split()
        start = rng.randrange(max(len(words) - 3, 1))
        result.append((" ".join(words[start : start + rng.randint(1, 8)]), passage))
    return result
