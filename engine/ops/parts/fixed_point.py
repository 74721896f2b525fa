"""The integer multipliers of docs/arithmetic.md as terms, for whatever no tuned step rescales."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from gemmserve.engine.compile.terms import Term, TermLike, apply, equal, where
from gemmserve.kernels.tensor_steps import Op


def mul32(a: TermLike, b: TermLike) -> Term:
    return apply(Op.MUL32, a, b)


def away(x: Term, bits: TermLike) -> Term:
    return apply(Op.ROUND_SHIFT, x, bits)


def shift_saturating(x: Term, bits: TermLike) -> Term:
    """`sat32(x << bits)`."""
    return where(equal(x << bits >> bits, x), x << bits, (x >> 31) ^ (2**31 - 1))


def rescaled(x: Term, multiplier: ArrayLike, exponent: ArrayLike) -> Term:
    """`D(x, m, e)`. Arrays of `m` and `e` broadcast against `x`."""
    left, right = np.maximum(exponent, 0), np.maximum(np.negative(exponent), 0)
    x = shift_saturating(x, Term.of(np.asarray(left))) if left.any() else x
    x = mul32(x, Term.of(np.asarray(multiplier)))
    return away(x, Term.of(np.asarray(right))) if right.any() else x
