"""Finds and replaces the tensors in nested containers."""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

# Sequences of numbers or characters, which hold no tensor.
BUFFERS = (array.array, bytearray)
_FLAT = (str, bytes, range, memoryview, collections.UserString, *BUFFERS)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to all that is no list, tuple, mapping or dataclass, in a fixed order.

    A container is copied only if something in it changes, and keeps its type.
    """
    return _map(function, tree, is_batch=False)


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Like `map_leaves`, but rebuilds containers as a `DataLoader` with `pin_memory` does.

    It looks into every kind of sequence, and copies every mutable container.
    """
    return _map(function, batch, is_batch=True)


def _map(function: Callable[[Any], Any], tree: Any, is_batch: bool) -> Any:
    kind = type(tree)
    if isinstance(tree, torch.Tensor) or kind in _FLAT:
        return function(tree)
    if is_batch and kind is list:
        return [_map(function, item, is_batch) for item in tree]
    if is_batch and kind is dict:
        return {key: _map(function, item, is_batch) for key, item in tree.items()}
    items: dict[Any, Any]
    if isinstance(tree, Mapping):
        items, rebuild = dict(tree.items()), _rebuild_mapping
    elif isinstance(tree, (list, tuple)) or (is_batch and _is_other_sequence(tree)):
        items, rebuild = dict(enumerate(tree)), _rebuild_sequence
        if isinstance(tree, torch.nn.utils.rnn.PackedSequence):
            # PyTorch reads these on the CPU.
            del items[tree._fields.index("batch_sizes")]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
        rebuild = _rebuild_dataclass
    else:
        return function(tree)
    changes = {
        key: new for key, old in items.items() if (new := _map(function, old, is_batch)) is not old
    }
    if changes or (is_batch and not isinstance(tree, tuple)):
        return rebuild(tree, changes)
    return tree


def _is_other_sequence(tree: Any) -> bool:
    return isinstance(tree, Sequence) and not (isinstance(tree, _FLAT) or hasattr(type(tree), "to"))


def _rebuild_mapping(tree: Any, changes: dict[Any, Any]) -> Any:
    return _rebuild(tree, dict(tree), changes, isinstance(tree, MutableMapping))


def _rebuild_sequence(tree: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple):
        items = [changes.get(i, item) for i, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return _rebuild(tree, list(tree), changes, isinstance(tree, MutableSequence))


def _rebuild_dataclass(tree: Any, changes: dict[Any, Any]) -> Any:
    instance = copy.copy(tree)
    for name, value in changes.items():
        object.__setattr__(instance, name, value)
    return instance


def _rebuild(tree: Any, plain: Any, changes: dict[Any, Any], mutable: bool) -> Any:
    """A copy of `tree` with `changes`: of its type if it can be, or else the dict or list `plain`.

    A mutable container is copied and not constructed, which keeps its attributes.
    """
    before = plain.copy()
    for key, value in changes.items():
        plain[key] = value
    try:
        if not mutable:
            return type(tree)(plain)
        values = before.values() if isinstance(before, dict) else before
        result = _copy_store(tree, {id(value): value for value in values})
        for key, value in changes.items():
            result[key] = value
            if tree[key] is value:
                # The copy shares its store with the caller's container.
                tree[key] = before[key]
                return plain
    except TypeError:
        return plain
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


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
