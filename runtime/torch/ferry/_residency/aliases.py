"""Finds the aliases that a weight has before it is streamed, which no streamer can follow."""

from __future__ import annotations

import collections
import gc
import sys
import warnings

import torch

from ferry import _C
from ferry._residency import weights


def warn_of_aliases(
    device: torch.device, specs: list[_C._WeightSpec], kept: list[torch.Tensor]
) -> None:
    """A pageable weight moves to a GPU as by `Module.to`, which also leaves its aliases behind."""
    kept_leaves = (leaf for tensor in kept for leaf in weights.leaves(tensor))
    known = weights.unique([*(spec[1] for spec in specs), *filter(weights.is_dense, kept_leaves)])
    exposed = [
        (name, tensor)
        for name, tensor, _ in specs
        if tensor.numel() > 0 and (tensor.device == device or tensor.is_pinned())
    ]

    def find() -> list[str]:
        shared = _shared_storages(known)
        return [name for name, tensor in exposed if _key(tensor) in shared]

    if not find():
        return
    gc.collect()
    if names := find():
        warnings.warn(
            f'"{names[0]}" shares its memory with a tensor, array or storage that streaming '
            "cannot follow, such as an earlier state_dict(). That alias may show old values, and "
            "a write through it may not reach the weight. Drop or clone it before stream_weights, "
            "or put the weight in `keep`.",
            stacklevel=4,
        )


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _shared_storages(tensors: list[torch.Tensor]) -> set[int]:
    """The storages of `tensors` that anything else holds."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[_key(tensor)].append(tensor)
    # What PyTorch and Python themselves add to the counts depends on their versions.
    plain = _excess_references([torch.empty(1, device="cpu")])
    view = _excess_references([torch.empty(1, device="cpu")[:]])
    return {key for key, group in groups.items() if not _excess_references(group) <= plain | view}


def _excess_references(group: list[torch.Tensor]) -> set[tuple[str, int]]:
    """The references to a storage, and to its views' bases, other than those from `group`."""
    storage = group[0].untyped_storage()
    bases = _other_bases(group)
    counts = {
        ("storage", torch._C._storage_Use_Count(storage._cdata) - len(group) - len(bases)),
        ("storage object", sys.getrefcount(storage)),
    }
    for base in bases:
        views = sum(tensor._base is base for tensor in group)
        others = base._use_count() - views  # type: ignore[attr-defined]
        counts |= {("base", others), ("base object", sys.getrefcount(base))}
    return counts


def _other_bases(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """A view keeps its base alive, which is no alias unless something else holds it too."""
    ours = set(map(id, group))
    bases = (t._base for t in group if t._base is not None and _key(t._base) == _key(t))
    return weights.unique(base for base in bases if id(base) not in ours)
