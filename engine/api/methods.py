"""A method for each operator, made from its fields, for `Engine` and both clients.

Editors and type checkers read methods.pyi in place of this file. stub.py writes it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence  # noqa: F401 (signatures name it)
from typing import Any, Literal  # noqa: F401

from gemmserve.engine.api.operators import RUNNABLE
from gemmserve.engine.api.signatures import docstring_of, signature_of
from gemmserve.engine.compile.operator import Operator
from gemmserve.engine.images.decoding import ImageSource  # noqa: F401
from gemmserve.engine.tensors.operands import QuantizationLike, TensorLike  # noqa: F401
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo


class OperatorMethods(ABC):
    """Keywords are the fields of the HTTP API. One result is a `Tensor`; several are a dict."""

    @abstractmethod
    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...

    @abstractmethod
    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]: ...

    def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
        return _one_or_all(self._validate(operator, fields))


class AsyncOperatorMethods(ABC):
    """The same as coroutines."""

    @abstractmethod
    async def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]: ...

    @abstractmethod
    async def _validate(
        self, operator: str, fields: Mapping[str, Any]
    ) -> dict[str, TensorInfo]: ...

    async def validate(self, operator: str, /, **fields: Any) -> Any:
        """Describes the results, or raises what running would. Data is optional."""
        return _one_or_all(await self._validate(operator, fields))


def _add_methods(operator: type[Operator]) -> None:
    name, signature, docstring = operator.name, signature_of(operator), docstring_of(operator)
    unwrap: Callable[[Any], Any] = dict if operator.returns_dict is True else _one_or_all

    # Keywords go to the engine unchecked, so a wrong one gets the error that it would over HTTP.
    def blocking(self: OperatorMethods, /, *arguments: Any, **fields: Any) -> Any:
        return unwrap(self._run(name, _by_name(operator, arguments, fields)))

    async def coroutine(self: AsyncOperatorMethods, /, *arguments: Any, **fields: Any) -> Any:
        return unwrap(await self._run(name, _by_name(operator, arguments, fields)))

    annotations = {key: one.annotation for key, one in list(signature.parameters.items())[1:]}
    for owner, method in ((OperatorMethods, blocking), (AsyncOperatorMethods, coroutine)):
        method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
        method.__signature__, method.__doc__ = signature, docstring
        method.__annotations__ = annotations | {"return": signature.return_annotation}
        setattr(owner, name, method)


def _by_name(
    operator: type[Operator], arguments: tuple[Any, ...], fields: dict[str, Any]
) -> dict[str, Any]:
    if len(arguments) > len(operator.positional):
        names = " and ".join(operator.positional)
        raise TypeError(f"{operator.name}() takes only {names} by position; name the others")
    for name, value in zip(operator.positional, arguments, strict=False):
        if name in fields:
            raise TypeError(f"{operator.name}() got multiple values for argument {name!r}")
        fields[name] = value
    return fields


def _one_or_all(results: dict[str, Any]) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results


for _operator in RUNNABLE.values():
    _add_methods(_operator)
