"""Finds and replaces the tensors in nested containers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to all that is no list, tuple, mapping or dataclass, in a fixed order.

    A container is copied only if something in it changes, and keeps its type.
    """
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        changes = _changes(function, tree.items())
        if not changes:
            return tree
        if not isinstance(tree, MutableMapping):
            return {**tree, **changes}
        return _updated(tree, changes)
    if isinstance(tree, (list, tuple)):
        positions = dict(enumerate(tree))
        if isinstance(tree, torch.nn.utils.rnn.PackedSequence):
            # PyTorch reads these on the CPU.
            del positions[tree._fields.index("batch_sizes")]
        changes = _changes(function, positions.items())
        if not changes:
            return tree
        items = [changes.get(i, item) for i, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree)]
        changes = _changes(function, [(name, getattr(tree, name, None)) for name in names])
        instance = copy.copy(tree) if changes else tree
        for name, value in changes.items():
            object.__setattr__(instance, name, value)
        return instance
    return function(tree)


def _updated(mapping: MutableMapping[Any, Any], changes: dict[Any, Any]) -> Any:
    """A copy of `mapping` with `changes`: of its type if that can be copied, or else a dict."""
    before = dict(mapping)
    result = _copy_store(mapping, {id(value): value for value in before.values()})
    for key, value in changes.items():
        result[key] = value
        if mapping[key] is value:
            mapping[key] = before[key]
            return before | changes
    return result


def _copy_store(store: Any, copies: dict[int, Any]) -> Any:
    """Copies a container and those that it wraps. `copies` has what stands for an object, by id."""
    result = copies[id(store)] = copy.copy(store)
    attributes = getattr(store, "__dict__", {})
    if attributes is store:
        result.__dict__ = result
        return result
    for name, inner in attributes.items():
        if isinstance(inner, (MutableMapping, list)):
            known = id(inner) in copies
            vars(result)[name] = copies[id(inner)] if known else _copy_store(inner, copies)
    return result


def _changes(function: Callable[[Any], Any], items: Any) -> dict[Any, Any]:
    return {key: new for key, old in items if (new := map_leaves(function, old)) is not old}


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
