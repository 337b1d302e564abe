"""Refusals of optimizers whose steps cannot be taken in parts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from ferry import _C
from ferry._optimizer import kinds
from ferry._optimizer.guarded_state import GuardedState
from ferry.errors import InvalidArgumentError


def check_optimizer(optimizer: torch.optim.Optimizer) -> type:
    """Returns its class in `kinds.COPIES`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"offload_optimizer takes an optimizer, not {type(optimizer).__name__}")
    name = type(optimizer).__name__
    if (kind := kinds.known_kind(optimizer)) is None:
        names = ", ".join(sorted(kind.__name__ for kind in kinds.COPIES))
        raise InvalidArgumentError(
            f"{name} is not known to update each parameter by itself, so its state cannot be "
            f"offloaded in parts; these of torch.optim are: {names}"
        )
    if isinstance(optimizer.state, GuardedState):
        raise InvalidArgumentError(f"the state of this {name} is offloaded already")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise InvalidArgumentError("the state of a differentiable optimizer cannot be offloaded")
    if kinds.is_step_replaced(optimizer):
        raise InvalidArgumentError(
            f"the step of this {name} has been replaced; offload it before that"
        )
    return kind


def _refuse(param: torch.Tensor, problem: str) -> None:
    raise InvalidArgumentError(
        "Ferry cannot offload this optimizer's state, because its parameter of shape "
        f"{tuple(param.shape)} {problem}"
    )


def check_apart(params: Sequence[torch.Tensor]) -> None:
    """The order of the updates would matter for parameters that share bytes."""
    trained = [param for param in params if param.requires_grad and param.numel()]
    trained.sort(key=lambda param: param.data_ptr())
    for first, second in itertools.pairwise(trained):
        if first.data_ptr() + first.nbytes > second.data_ptr():
            _refuse(second, "shares memory with another; tie weights by using one Parameter")


def check_params(params: Sequence[torch.Tensor], device: torch.device, may_stream: bool) -> None:
    for param in params:
        if _C.is_streamed(param):
            if param.requires_grad and not may_stream:
                _refuse(param, "is streamed, which update_in_backward does not allow")
        elif param.device != device:
            _refuse(param, f"is on {param.device}, but the runtime is on {device}")
        elif not _C.is_plain(param):
            _refuse(param, f"is a {type(param).__name__} or not dense, as under FSDP2")
    check_apart(params)
