"""Leaves the layers at a network's ends in float32, if it takes 8 bits badly.

The first see an image's faint shades beside its full contrast, and round a flat area all one way,
so their errors do not average out. Nor do those of a classifier, which reads pooled features. Both
are a small part of the work.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

_SMALL_ERROR = 0.05  # it leaves a cosine of 0.999
# Shares of all the multiplications: a first layer starts before the one, and ends by the other.
_START, _END = 0.09, 0.15
_LAST = 0.01  # the most that the last layer may do


def layers_to_widen(
    work: Mapping[str, int], error_without: Callable[[Sequence[str]], float]
) -> list[str]:
    """`work` has each layer's multiplications, in the order of the layers."""
    total, done, ends = sum(work.values()), 0, []
    *others, last = work
    for name in others:
        if done >= _START * total or done + work[name] > _END * total:
            break
        ends.append(name)
        done += work[name]
    if work[last] <= _LAST * total:
        ends.append(last)
    helps = ends and error_without([]) > max(error_without(ends), _SMALL_ERROR)
    return ends if helps else []
