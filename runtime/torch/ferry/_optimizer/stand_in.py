"""Runs an optimizer's own step on some of its parameters."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.optim.optimizer import _foreach_supported_types

from ferry._optimizer import kinds
from ferry._optimizer.parts import Place, State

# For each parameter, the tensor that is updated in its place, which may be itself.
Twins = dict[torch.Tensor, torch.Tensor]


def _narrowed(group: dict[str, Any], twins: Twins) -> dict[str, Any]:
    narrowed = group | {"params": [twins[p] for p in group["params"] if p in twins]}
    # One parameter of an unknown class makes PyTorch choose other kernels for its whole group.
    if group.get("foreach", False) is None and not group.get("fused"):
        unknown = (p for p in group["params"] if type(p) not in _foreach_supported_types)
        if any(param.grad is not None for param in unknown):
            narrowed["foreach"] = False
    return narrowed


def step(
    optimizer: torch.optim.Optimizer, twins: Twins, state: State, views: dict[Place, torch.Tensor]
) -> None:
    """`views` show the tensors that are hidden in `state`."""
    entries = {
        param: {k: views[v] if type(v) is Place else v for k, v in state.get(param, {}).items()}
        for param in twins
    }
    groups = [_narrowed(group, twins) for group in optimizer.param_groups]
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        vars(optimizer),
        state=collections.defaultdict(dict, {twins[p]: entry for p, entry in entries.items()}),
        param_groups=[group for group in groups if group["params"]],
    )
    kinds.plain_step(type(optimizer))(stand_in)
    for param, entry in entries.items():
        for key, value in entry.items():
            place = state.setdefault(param, {}).get(key)
            if type(place) is not Place:
                state[param][key] = value
            elif value is not views[place]:
                views[place].copy_(value)
