"""Writes methods.pyi. When an operator changes, run `python -m gemmserve.engine.api.stub`."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path

from gemmserve.engine.api import methods
from gemmserve.engine.api.operators import RUNNABLE
from gemmserve.engine.api.signatures import NAMED_RESULTS, ONE_RESULT

PATH = Path(__file__).with_name("methods.pyi")
_HEAD = """\
# Written by `python -m gemmserve.engine.api.stub`. Do not edit.
# fmt: off
# ruff: noqa: E501
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from gemmserve.engine.images.decoding import ImageSource
from gemmserve.engine.tensors.operands import QuantizationLike, TensorLike
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
"""


def stub_text() -> str:
    lines = [_HEAD]
    for owner in (methods.OperatorMethods, methods.AsyncOperatorMethods):
        members = [text for name in vars(owner) for text in _declare(owner, name)]
        lines += [f"class {owner.__name__}(ABC):", textwrap.indent("\n".join(members), "    "), ""]
    return "\n".join(lines)


def _declare(owner: type, name: str) -> Iterator[str]:
    method = vars(owner)[name]
    if not inspect.isfunction(method):
        return
    signatures = [inspect.signature(method)]
    if name in RUNNABLE and isinstance(field := RUNNABLE[name].returns_dict, str):
        signatures = _overloads(signatures[0], field)
    keyword = "async def" if inspect.iscoroutinefunction(method) else "def"
    summary = (method.__doc__ or "").partition("\n")[0]
    for signature in signatures:
        if getattr(method, "__isabstractmethod__", False):
            yield "@abstractmethod"
        if len(signatures) > 1:
            yield "@overload"
        body = f'\n    """{summary}"""' if summary else " ..."
        yield f"{keyword} {name}{_source(signature)}:{body}"


def _overloads(signature: Signature, field: str) -> list[Signature]:
    """Without `field` there is one result, and with it there are several."""
    optional = signature.parameters[field]
    given = optional.annotation.removesuffix(" | None")
    cases = {
        ONE_RESULT: optional.replace(annotation="None"),
        NAMED_RESULTS: optional.replace(annotation=given, default=Parameter.empty),
    }
    return [
        Signature([*{**signature.parameters, field: parameter}.values()], return_annotation=result)
        for result, parameter in cases.items()
    ]


class _Unquoted(str):
    __repr__ = str.__str__


def _source(signature: Signature) -> str:
    parameters = [
        one if one.annotation is one.empty else one.replace(annotation=_Unquoted(one.annotation))
        for one in signature.parameters.values()
    ]
    text = str(Signature(parameters, return_annotation=_Unquoted(signature.return_annotation)))
    # Each keyword gets a line of its own.
    head, star, keywords = text.partition(" *,")
    return head + star + re.sub(r" (?=\w+: )", "\n    ", keywords)


if __name__ == "__main__":
    PATH.write_text(stub_text())
