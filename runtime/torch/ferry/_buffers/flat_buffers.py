"""Parameters and gradients in flat buffers, by Megatron's bucket and padding rules."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TypeAlias

import torch

from ferry import _C
from ferry._residency import weights
from ferry.errors import InvalidArgumentError

Params: TypeAlias = Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


class Bucket:
    """Neighbouring parameters, whose values and gradients NCCL can work on in place.

    Attributes:
        params: The parameters in it.
        param_data: Their values with the padding, in one dimension.
        grad_data: Their gradients, likewise.
    """

    def __init__(
        self,
        flats: tuple[_C.FlatBuffer, _C.FlatBuffer],
        index: int,
        param_data: torch.Tensor,
        grad_data: torch.Tensor,
    ) -> None:
        self._flats = flats
        self._index = index
        self.params: list[torch.Tensor] = []
        self.param_data = param_data
        self.grad_data = grad_data

    def param_shard(self, rank: int) -> torch.Tensor:
        """A rank's part of `param_data`, for an all-gather."""
        return self._flats[0].shard(self._index, rank)

    def grad_shard(self, rank: int) -> torch.Tensor:
        """A rank's part of `grad_data`, for a reduce-scatter."""
        return self._flats[1].shard(self._index, rank)


def _gather(view: torch.Tensor, param: torch.Tensor) -> None:
    """Takes a gradient that autograd has put elsewhere into its view."""
    grad = param.grad
    if grad is None or grad is view:
        return
    with torch.no_grad():
        if view.dtype == param.dtype:
            # Somebody has set the gradient to None, which means zero.
            param.grad = view.copy_(grad.to_dense())
        else:
            view.add_(grad)
            param.grad = None


class ParamAndGradBuffer:
    """What `Runtime.buffers.flatten` returns.

    Each parameter stays the same object, and becomes a view of `param_data`. Its gradient
    accumulates in its `main_grad`, a view of `grad_data`, which is also its `grad` if the dtypes
    are the same.

    Attributes:
        buckets: The first holds the last parameters, whose gradients are ready first.
    """

    def __init__(
        self,
        runtime: _C.Runtime,
        params: Params,
        grad_dtype: torch.dtype | None,
        rules: tuple[int, int, bool, bool],
    ) -> None:
        names = _trainable(params)
        self.params = list(names)
        dtype = self.params[0].dtype
        specs = [
            (name, param.shape, bool(getattr(param, "shared_embedding", False)))
            for param, name in names.items()
        ]
        values = _C.FlatBuffer(runtime, dtype, specs, *rules)
        self._grads = grads = _C.FlatBuffer(runtime, grad_dtype or dtype, specs, *rules)
        self.param_data = values.data()
        self.grad_data = grads.data()
        self.buckets = [
            Bucket((values, grads), index, *data)
            for index, data in enumerate(zip(values.buckets(), grads.buckets(), strict=True))
        ]
        self._main_grads = [grads.view(i)[0] for i in range(len(specs))]
        views = [values.view(i) for i in range(len(specs))]
        with torch.no_grad():
            for param, (view, _), grad in zip(self.params, views, self._main_grads, strict=True):
                view.copy_(param)
                if param.grad is not None:
                    grad.copy_(param.grad.to_dense())
        for param, (view, bucket), grad in zip(self.params, views, self._main_grads, strict=True):
            param.data = view
            weights.mark_flat(param)
            param.main_grad = grad  # type: ignore[attr-defined]
            hook = functools.partial(_gather, grad)
            param.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
            self.buckets[bucket].params.insert(0, param)
        self._attach()

    def _attach(self) -> None:
        for param, grad in zip(self.params, self._main_grads, strict=True):
            param.grad = grad if grad.dtype == param.dtype else None

    def zero_grad(self) -> None:
        """Zeroes every gradient with one fill. Call it in place of the optimizer's."""
        self._grads.zero()
        self._attach()


def _trainable(params: Params) -> dict[torch.Tensor, str]:
    names: dict[torch.Tensor, str] = {}
    for index, item in enumerate(params):
        name, param = item if isinstance(item, tuple) else (f"#{index}", item)
        if not param.requires_grad:
            continue
        dtype = next(iter(names), param).dtype
        if param.dtype != dtype:
            raise InvalidArgumentError(
                f'parameter "{name}" is {param.dtype}, but those before it are {dtype}; '
                "flatten each dtype by itself"
            )
        if not (_C.is_plain(param) and param.is_leaf):
            raise InvalidArgumentError(f'parameter "{name}" is not a dense leaf; leave it out')
        if hasattr(param, "main_grad"):
            raise InvalidArgumentError(f'parameter "{name}" is in a flat buffer already')
        names.setdefault(param, name)
    if not names:
        raise InvalidArgumentError("there is no parameter that requires a gradient")
    return names
