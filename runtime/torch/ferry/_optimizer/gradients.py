"""The gradients of streamed weights, in pinned memory.

Such a gradient is a tensor of the device with no memory there. Each operator on it brings its bytes
to the device and runs PyTorch's own kernel, so accumulation and clipping keep their bits.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from ferry import _C
from ferry._optimizer.parts import is_large
from ferry.errors import Error

_aten: Any = torch.ops.aten
# More would not fit the window.
_MOST_PREFETCHED = 32


def window_for(gradient_bytes: int) -> int:
    return min(gradient_bytes // 5, 1 << 30)


class _Home:
    """A group that one gradient and its views share. It serves another when they are gone."""

    def __init__(self, owner: Gradients, number: int, size: int) -> None:
        self.owner, self.number, self.size = owner, number, size

    def run(self, function: Callable[[torch.Tensor], Any], writes: bool) -> Any:
        """Calls `function` with the group's bytes, which it must not keep."""
        results = []
        run = self.owner.native.update if writes else self.owner.native.read
        with self.owner.lock:
            run([self.number], lambda _, data: results.append(function(data)))
        return results[0]


class OffloadedGradient(torch.Tensor):
    _home: _Home

    def __new__(cls, home: _Home, like: torch.Tensor, device: torch.device) -> OffloadedGradient:
        gradient: OffloadedGradient = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        gradient._home = home
        return gradient

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedGradient({self.clone()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.cpu().clone().tolist()

    def data_ptr(self) -> int:
        raise Error("an offloaded gradient has no address on the GPU; clone it first")

    def _view(self, data: torch.Tensor) -> torch.Tensor:
        """This tensor, if its group's bytes were `data`."""
        elements = data.view(self.dtype)
        offset = elements.storage_offset() + self.storage_offset()
        return elements.as_strided(self.shape, self.stride(), offset)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
            raise Error(f"{op} cannot run on an offloaded gradient; clone the gradient first")
        if op is _aten.record_stream.default:
            return None
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return _view_of(op, args, kwargs)
        if "_foreach_" in op.name():
            return _run_each(op, args, kwargs)
        return _run(op, args, kwargs)


# Otherwise clipping would choose other kernels, which round differently.
_foreach_utils._foreach_supported_types.append(OffloadedGradient)  # type: ignore[arg-type]


def _gradients(values: Any) -> list[OffloadedGradient]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, OffloadedGradient)]


def _view_of(op: Any, args: Any, kwargs: Any) -> Any:
    base: OffloadedGradient = args[0]
    home = base._home
    data = torch.empty(home.size, dtype=torch.uint8, device="meta")
    views = op(base._view(data), *args[1:], **kwargs)
    if any(view.is_conj() or view.is_neg() for view in tree_leaves(views)):
        raise Error(f"{op} cannot run on an offloaded gradient; clone the gradient first")
    with torch.inference_mode(base.is_inference()):
        return tree_map_only(torch.Tensor, lambda v: OffloadedGradient(home, v, base.device), views)


def _run_each(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator over lists for one element after another."""
    rows = [
        [[value[i]] if isinstance(value, list) else value for value in args]
        for i in range(len(args[0]))
    ]
    results: list[Any] = []
    for index, row in enumerate(rows):
        prefetch(_gradients(rows[index : index + _MOST_PREFETCHED]))
        results += _run(op, row, kwargs) or []
    return results if op._schema.returns else None


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    arguments = op._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    outputs = [values.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    written = {gradient._home for gradient in _gradients(outputs)}
    homes = {gradient._home for gradient in _gradients(values)}

    def call(data: dict[_Home, torch.Tensor]) -> Any:
        given = {}

        def unwrap(gradient: OffloadedGradient) -> torch.Tensor:
            view = gradient._view(data[gradient._home])
            given[view] = gradient
            return view

        plain_args, plain_kwargs = tree_map_only(OffloadedGradient, unwrap, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: given.get(tensor, tensor), result)

    if len(homes) == 1 and written:
        (home,) = homes
        result = home.run(lambda data: call({home: data}), writes=True)
        home.owner.prefetch_after(home)
        return result
    copies = {home: home.run(torch.clone, writes=False) for home in homes}
    result = call(copies)
    for home in written:
        home.run(lambda data, home=home: data.copy_(copies[home]), writes=True)  # type: ignore[misc]
    return result


def prefetch(tensors: Iterable[torch.Tensor | None]) -> None:
    """Says which gradients are used next, in order."""
    offloaded = (tensor._home for tensor in tensors if isinstance(tensor, OffloadedGradient))
    homes = list(itertools.islice(offloaded, _MOST_PREFETCHED))
    for owner in {home.owner for home in homes}:
        with owner.lock:
            owner.native.prefetch([home.number for home in homes if home.owner is owner])


class Gradients:
    def __init__(self, native: _C.OptimizerState) -> None:
        self.native, self.lock = native, threading.RLock()
        self._spare: dict[tuple[int, torch.dtype], list[int]] = collections.defaultdict(list)
        # The groups that hold a gradient, in the order in which backward has made those.
        self._live: weakref.WeakValueDictionary[int, _Home] = weakref.WeakValueDictionary()

    @torch.no_grad()
    def adopt(self, param: torch.Tensor) -> None:
        """Moves a new gradient off the device."""
        gradient = param.grad
        if gradient is None or not is_large(gradient) or gradient.requires_grad:
            return
        # A view belongs to the program's own buffer.
        if gradient._base is not None or gradient.untyped_storage().nbytes() != gradient.nbytes:
            return
        with self.lock:
            kind = gradient.nbytes, gradient.dtype
            spare = self._spare[kind]
            number = spare.pop() if spare else self.native.add(*kind)
            self._live[number] = home = _Home(self, number, gradient.nbytes)
            weakref.finalize(home, spare.append, number)
            self.native.clear(number)
            offloaded = OffloadedGradient(home, gradient, gradient.device)
            home.run(lambda data: offloaded._view(data).copy_(gradient), writes=True)
        param.grad = offloaded

    def prefetch_after(self, home: _Home) -> None:
        """A backward pass accumulates in the order of the one before it."""
        if torch._C._current_graph_task_id() == -1:
            return
        with self.lock:
            order = list(self._live)
            after = order.index(home.number) + 1
            self.native.prefetch([*order[after:], *order[:after]][:_MOST_PREFETCHED])
