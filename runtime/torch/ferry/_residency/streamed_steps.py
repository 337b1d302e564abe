"""Optimizer steps over streamed weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from ferry import _C
from ferry._optimizer import kinds
from ferry._optimizer.guarded_state import GuardedState


def move_state(
    state: dict[str, Any], param: torch.Tensor, group: dict[str, Any], device: torch.device
) -> None:
    """`load_state_dict` has put a weight's state where that was, which may be the CPU."""
    if device.type == "cpu":
        return
    step_too = group.get("fused") or group.get("capturable")
    keys = [key for key in state if step_too or key != "step"]
    values = [state[key] for key in keys]
    if not all(isinstance(value, torch.Tensor) for value in values):
        values = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    # Some optimizers keep scalars of their own on the CPU.
    if any(value.is_cpu and (value.dim() > 0 or param.dim() == 0) for value in values):
        moved = tree_map_only(torch.Tensor, lambda t: t.to(device), [state[key] for key in keys])
        state.update(zip(keys, moved, strict=True))
    elif step_too and torch.is_tensor(state.get("step")):
        state["step"] = state["step"].to(device)


class StreamedSteps:
    """Makes any `optimizer.step()` run on the device, as it would in a resident model.

    Args:
        weights: The streamed tensors, in the native streamer's order.
        blocks: For each block, the positions of its weights.
    """

    def __init__(
        self,
        native: _C.Streamer,
        device: torch.device,
        weights: list[torch.Tensor],
        blocks: list[list[int]],
    ) -> None:
        self._native, self._device = native, device
        self._positions = {id(weight): i for i, weight in enumerate(weights)}
        self._first_block = {i: b for b in reversed(range(len(blocks))) for i in blocks[b]}
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def block_of(self, weight: torch.Tensor) -> int:
        return self._first_block[self._positions[id(weight)]]

    def attach(self) -> None:
        # PyTorch keeps these hooks for good, and must not keep the model with them.
        alive = weakref.ref(self)

        def before(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
            if (steps := alive()) is not None:
                steps._before(optimizer)

        def after(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
            if (steps := alive()) is not None:
                steps._after(optimizer)

        self._handles.append(register_optimizer_step_pre_hook(torch.compiler.disable(before)))  # type: ignore[no-untyped-call]
        self._handles.append(register_optimizer_step_post_hook(torch.compiler.disable(after)))  # type: ignore[no-untyped-call]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _streamed(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, torch.Tensor]]:
        for group in optimizer.param_groups:
            yield from ((group, p) for p in group["params"] if id(p) in self._positions)

    def _stepped(self, optimizer: torch.optim.Optimizer) -> list[int]:
        return [self._positions[id(p)] for _, p in self._streamed(optimizer) if p.grad is not None]

    def _before(self, optimizer: torch.optim.Optimizer) -> None:
        streamed = list(self._streamed(optimizer))
        if not streamed or self._native.closed():
            return
        # Gradients that the user has put on the CPU ask for a step there.
        if any(p.grad is not None and p.grad.device != self._device for _, p in streamed):
            return
        for group, param in () if isinstance(optimizer.state, GuardedState) else streamed:
            if state := optimizer.state.get(param):
                move_state(state, param, group, self._device)
        self._native.begin_step(optimizer, self._stepped(optimizer))

    def _after(self, optimizer: torch.optim.Optimizer) -> None:
        if self._native.any_shown():
            self._native.end_step(optimizer, self._stepped(optimizer))

    def can_split(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether steps over one block each amount to one step. A global norm would not."""
        hooks = {*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()}
        return (
            type(optimizer) in kinds.COPIES
            and not isinstance(optimizer.state, GuardedState)
            and not kinds.is_step_replaced(optimizer)
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and all(getattr(hook, "__module__", None) == __name__ for hook in hooks)
        )

    def by_block(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        rest: list[list[torch.Tensor]] = [[] for _ in groups]
        due: dict[int, dict[int, list[torch.Tensor]]] = {}
        for number, group in enumerate(groups):
            for param in group["params"]:
                if param.grad is None:
                    continue
                if (position := self._positions.get(id(param))) is None:
                    rest[number].append(param)
                else:
                    due.setdefault(self._first_block[position], {}).setdefault(number, []).append(
                        param
                    )
        parts: list[_C._StepPart] = [
            (block, [groups[number] for number in due[block]], list(due[block].values()))
            for block in sorted(due)
        ]
        self._native.step(optimizer, [*parts, (None, list(groups), rest)])
