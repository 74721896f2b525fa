"""What text and image models share in trying int8, and in leaving some products in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.kernels.backend import Backend, NotFiniteError
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import CpuBackend, default_float_mode

_MOST_WIDENED = 0.5  # beyond this share of the products, little speed is left to gain


class Choice(NamedTuple):
    int8: list[str]  # products
    errors: Array  # for each probe


@contextmanager
def trial_backend() -> Iterator[Backend]:
    """Whatever fails on it is the model's fault, such as weights whose shapes do not fit."""
    with default_float_mode(), closing(CpuBackend()) as backend:
        try:
            yield backend
        except NotFiniteError:
            raise malformed("the model's numbers overflow float32") from None
        except GemmserveError as error:
            raise GemmserveError(str(error), error.code, "model") from None


def choose_products(
    products: list[str],
    errors_with: Callable[[list[str]], Array],
    harms: Callable[[Array], dict[str, float]],
    is_faithful: Callable[[Array], bool] | None,
) -> Choice | None:
    """All of them, or else all but the worst one, two, four, … None if that is never faithful.

    `harms` tells what each product does alone to the probes that have the largest errors.
    """
    errors = errors_with(products)
    if not is_faithful and np.isinf(errors).any():
        raise unsupported("the model's numbers are too large for int8; use the precision auto")
    if not is_faithful or is_faithful(errors):
        return Choice(products, errors)
    harm, count = harms(errors), 1
    worst_first = sorted(products, key=lambda name: -harm[name])
    while count <= _MOST_WIDENED * len(products):
        int8 = [name for name in products if name not in worst_first[:count]]
        if is_faithful(errors := errors_with(int8)):
            return Choice(int8, errors)
        count *= 2
    return None
