"""The optimizers that are known to update each parameter by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import optim


def _adam(group: dict[str, Any]) -> int:
    return 2 + bool(group["amsgrad"])


# For a parameter group, how many tensors of each parameter's size the optimizer keeps.
COPIES: dict[type, Callable[[dict[str, Any]], int]] = {
    optim.Adadelta: lambda _: 2,
    optim.Adafactor: lambda _: 0,
    optim.Adagrad: lambda _: 1,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.Adamax: lambda _: 2,
    optim.ASGD: lambda _: 1,
    optim.Muon: lambda _: 1,
    optim.NAdam: lambda _: 2,
    optim.RAdam: lambda _: 2,
    optim.RMSprop: lambda group: 1 + (group["momentum"] > 0) + bool(group["centered"]),
    optim.Rprop: lambda _: 2,
    optim.SGD: lambda group: int(group["momentum"] != 0),
    optim.SparseAdam: lambda _: 2,
}


def plain_step(kind: type[torch.optim.Optimizer]) -> Any:
    """The class's `step`, without the wrapper that runs hooks."""
    step: Any = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def known_kind(optimizer: torch.optim.Optimizer) -> type | None:
    """The class in `COPIES` whose step it has, or None."""
    kind = next((kind for kind in type(optimizer).__mro__ if kind in COPIES), None)
    return kind if kind and plain_step(kind) is plain_step(type(optimizer)) else None


def is_step_replaced(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something other than a scheduler has wrapped this optimizer's `step`."""
    patch = vars(optimizer).get("step")
    return patch is not None and not hasattr(patch, "_wrapped_by_lr_sched")
