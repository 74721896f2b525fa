"""Flat names such as `a.scale` or `inputs.0`, which forms and safetensors use for nested fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gemmserve.engine.compile.form import MAX_TENSORS
from gemmserve.engine.compile.operator import Arity
from gemmserve.engine.errors import invalid
from gemmserve.engine.tensors.operands import lower_keys


def nest(
    fields: Mapping[str, Any], parts: list[tuple[str, Any]], arities: Mapping[str, Arity]
) -> dict[str, Any]:
    """`fields`, with each part put where its name says."""
    nested = lower_keys(fields)
    for field, arity in arities.items():
        if arity == Arity.LIST and isinstance(nested.get(field), list):
            nested[field] = {
                str(i): item for i, item in enumerate(nested[field]) if item is not None
            }
    for name, value in parts:
        path, is_tensor = _path(name, arities)
        if is_tensor and not isinstance(value, str | dict):
            path.append("data")  # beside any a.scale and the like
        _insert(nested, path, value, name)
    for field, arity in arities.items():
        if arity == Arity.LIST and isinstance(nested.get(field), dict):
            nested[field] = _as_list(nested[field], field)
    return nested


def names_tensor(name: str, arities: Mapping[str, Arity]) -> bool:
    return _path(name, arities)[1]


def _path(name: str, arities: Mapping[str, Arity]) -> tuple[list[str], bool]:
    field, dot, rest = name.partition(".")
    arity = arities.get(field := field.lower())
    if arity == Arity.NAMED and dot:
        return [field, rest], True  # a model's input may have dots in its name
    path = name.lower().split(".", 3)
    return path, arity is not None and len(path) == (1 if arity == Arity.ONE else 2)


def _insert(tree: dict[str, Any], path: list[str], value: Any, name: str) -> None:
    *branches, leaf = path
    for branch in branches:
        if tree.get(branch) is None:
            tree[branch] = {}
        tree = tree[branch]
        if not isinstance(tree, dict):
            raise invalid(name, f"clashes with {branch}, which was already given whole")
    if isinstance(value, dict) and isinstance(tree.get(leaf), dict):
        for key, item in value.items():
            _insert(tree[leaf], [key], item, name)
    elif tree.get(leaf) is not None:
        raise invalid(name, "is given twice")
    else:
        tree[leaf] = value


def _as_list(items: dict[str, Any], field: str) -> list[Any]:
    for index in range(min(len(items), MAX_TENSORS + 1)):
        if str(index) not in items:
            complaint = f"is missing; number the tensors {field}.0, {field}.1 and so on"
            raise invalid(f"{field}.{index}", complaint, "missing_field")
    return [items[str(index)] for index in range(min(len(items), MAX_TENSORS + 1))]
