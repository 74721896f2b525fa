"""The texts on which int8 is compared with float32. A language model wrote them.

Short and foreign texts are the hard ones, so there are many of both. Changing any of them may
change the digest that a source gives.
"""

from __future__ import annotations

from gemmserve.engine.text.card import Task
from gemmserve.engine.text.tokens import Text

_SHORT = (
    "",
    "tea",
    "Lighthouse",
    "42",
    "?!",
    "not bad",
    "refund my order",
    "best way to store basil",
    "How far away is the Moon?",
    "It was fine, I suppose, if a little long.",
    "The plot is silly, but the two leads are hard to dislike.",
    "I wanted to love it, and for an hour I nearly did.",
    "ERROR 502: upstream closed the connection after 30.0 s",
    "for (int i = 0; i < n; ++i) total += a[i] * b[i];",
    "happy birthday 🎂🎉 see you at 8!!",
    "Der Zug nach Hamburg fällt heute leider aus.",
    "Où puis-je acheter des timbres le dimanche ?",
    "Mañana lloverá en casi todo el norte.",
    "Bu akşam yemekte ne var?",
    "Библиотека закрыта на ремонт до весны.",
    "Καλημέρα σας",
    "مرحبا",
    "أين تقع أقرب محطة للقطار؟",
    "הספר מונח על השולחן",
    "आज मौसम बहुत अच्छा है।",
    "谢谢",
    "这家饭店的面条又便宜又好吃。",
    "明日の会議は十時に始まります。",
    "오늘은 집에서 쉬고 싶어요.",
    "ร้านเปิดกี่โมง",
)
# Questions, each with a passage that answers it.
_ANSWERED = (
    (
        "why does bread rise",
        "Yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading turns the "
        "flour's proteins into a stretchy net that traps the gas, so the dough swells. In the "
        "oven the bubbles grow once more, until the heat kills the yeast and sets the crumb.",
    ),
    (
        "what causes the tides",
        "The Moon pulls harder on the near side of the Earth than on the far side, which draws "
        "the oceans into two bulges. A coast passes through both each day. When the Sun and the "
        "Moon line up, the range is at its widest, and harbours that are usually safe can flood.",
    ),
    (
        "can my landlord keep the deposit",
        "The deposit must be returned within 30 days of the end of the tenancy, less any unpaid "
        "rent and the cost of repairs beyond ordinary wear. The landlord has to list each "
        "deduction in writing (see section 4.2), and the tenant may dispute it.",
    ),
    (
        "speed up a slow database query",
        "Look at the plan first. A scan of the whole table usually means that no index covers "
        "the columns in the WHERE clause. Adding one took our report from 14 s to 90 ms, though "
        "every insert now pays a little to keep it up to date.",
    ),
    (
        "wann blühen Kirschbäume",
        "Je nach Lage blühen Kirschbäume zwischen Ende März und Anfang Mai. Ein später Frost "
        "kann in einer einzigen Nacht die ganze Ernte vernichten, weshalb manche Bauern ihre "
        "Bäume mit Wasser besprühen oder kleine Feuer zwischen den Reihen anzünden.",
    ),
)
# Questions that those passages half answer, where a score is least settled.
_NEAR = (
    "how hot should the oven be for dough",
    "when do harbours flood",
    "who pays for repairs",
    "do inserts get slower",
    "Frost im Mai",
)


def probe_texts(task: Task) -> list[Text]:
    questions, passages = zip(*_ANSWERED, strict=True)
    long = " ".join(passages)
    if task != "rerank":
        return [*_SHORT, *passages, long]
    return [
        *_ANSWERED,
        *zip(_NEAR, passages, strict=True),
        *((question, passage[:90]) for question, passage in _ANSWERED),
        *zip(_SHORT[1::2], _SHORT[1::2], strict=True),
        *zip(questions, _SHORT[::6], strict=True),
        (questions[1], long),
    ]
