"""Updates that run during the last backward pass of a step.

The new weights take the gradients' place in memory, and `optimizer.step()` copies them into the
model. So the rest of backward reads the old weights, as it would otherwise.
"""

from __future__ import annotations

import collections
import copy
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ferry import _C
from ferry._optimizer import stand_in
from ferry._optimizer.parts import Parts
from ferry.errors import Error

_aten: Any = torch.ops.aten


class _SpentGradient(torch.Tensor):
    """Stands for a gradient that an update has used. It can only be zeroed."""

    _param: weakref.ref[torch.Tensor]

    def __new__(cls, param: torch.Tensor) -> _SpentGradient:
        spent: _SpentGradient = cls._make_wrapper_subclass(
            cls, param.shape, param.stride(), dtype=param.dtype, device=param.device
        )
        spent._param = weakref.ref(param)
        return spent

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that an update in backward has used>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in (_aten.zero_.default, _aten._foreach_zero_.default):
            raise Error(
                f"{op} was given a gradient that update_in_backward has used and freed. That "
                "option is for loops with so many backward passes in each step, and with no "
                "clipping, GradScaler, DDP or other use of the gradients. Close its handle "
                "before you replace the optimizer"
            )
        for tensor in tree_leaves(args):
            if not isinstance(tensor, _SpentGradient):
                tensor.zero_()
            elif (param := tensor._param()) is not None and param.grad is tensor:
                param.grad = torch.zeros_like(param)
        return args[0] if op is _aten.zero_.default else None


def _settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Equal for as long as a step would do the same."""
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    values = [*tree_leaves(groups), getattr(optimizer, "grad_scale", None)]
    return [(id(v), v._version) if torch.is_tensor(v) else copy.copy(v) for v in values]


class EarlyUpdates:
    """What has happened since the last step."""

    def __init__(self, optimizer: torch.optim.Optimizer, parts: Parts, passes: int) -> None:
        self._optimizer, self._parts, self._passes = optimizer, parts, passes
        self._order: list[int] = []  # In which the last step's parts became ready.
        self.reset()

    def reset(self) -> None:
        self._counts: collections.Counter[torch.Tensor] = collections.Counter()
        self._streams: dict[torch.Tensor, Any] = {}
        self._numbers: dict[torch.Tensor, int] = {}
        self._done: list[int] = []
        self._results: stand_in.Twins = {}
        self._watches: list[_C.WriteWatch] = []
        self._settings: list[Any] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._done)

    def is_ready(self, param: torch.Tensor) -> bool:
        """Counts one backward pass for `param`."""
        self._counts[param] += 1
        self._streams[param] = torch.get_device_module(param.device).current_stream()
        return self._counts[param] == self._passes

    def prefetch(self) -> None:
        order = dict.fromkeys([*self._order, *reversed(self._parts.places)])
        due = [n for n in order if n in self._parts.places and n not in self._done]
        self._parts.native.prefetch(due)

    @torch.no_grad()
    def update_part_of(self, param: torch.Tensor) -> None:
        """Does so if all of its gradients are whole, and were made on the current stream."""
        parts = self._parts
        if not self._done:
            stepped = {p for group in self._optimizer.param_groups for p in group["params"]}
            whole = [n for n in parts.places if stepped.issuperset(parts.params_of(n))]
            self._numbers = {p: n for n in whole for p in parts.params_of(n)}
        if (number := self._numbers.get(param)) is None:
            return
        params = parts.params_of(number)
        if not all(
            self._counts[p] == self._passes
            and self._streams[p] == self._streams[param]
            and p.grad is not None
            and not p.grad.requires_grad
            for p in params
        ):
            return
        self._settings = self._settings or _settings(self._optimizer)
        self._done.append(number)
        twins = {p: p.detach().clone() for p in params}
        for p, twin in twins.items():
            twin.grad, p.grad = p.grad, _SpentGradient(p)
        with torch._C._DisableAutocast():
            parts.update(
                number, lambda views: stand_in.step(self._optimizer, twins, parts.state, views)
            )
        for twin in twins.values():
            # A gradient that was zeroed, and not freed, may belong to another stream.
            if twin.grad is not None and not twin.is_cpu:
                twin.grad.record_stream(self._streams[param])
            twin.grad = None
        self._results |= twins
        self._watches.append(_C.WriteWatch(params))
        self.prefetch()

    @torch.no_grad()
    def commit(self) -> set[torch.Tensor]:
        """Gives the model its new weights, and returns those."""
        results = self._results
        if self._done:
            self._check()
            self._order = self._done
            self._watches.clear()
            torch._foreach_copy_(list(results), list(results.values()))
        for param, twin in results.items():
            stream = torch.get_device_module(param.device).current_stream()
            if not twin.is_cpu and stream != self._streams[param]:
                twin.record_stream(stream)
        self.reset()
        return set(results)

    def _check(self) -> None:
        if len(self._watches) < len(self._done):
            problem = "one of them was cut short"
        elif self._settings != _settings(self._optimizer):
            problem = "the optimizer's settings, such as its learning rate, have changed since"
        elif any(watch.changed() for watch in self._watches):
            problem = "a weight has been changed since"
        elif any(type(param.grad) is not _SpentGradient for param in self._results):
            problem = "a gradient has been reset or replaced since"
        else:
            return
        raise Error(
            f"update_in_backward has begun this step's updates, but {problem}. The weights are "
            "those of the last step, and the optimizer's state is not; load it from a checkpoint"
        )
