"""What a streamer attaches to one block: its hooks, and what `to` and `deepcopy` do to it."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ferry import _C, _tree
from ferry._residency import weights
from ferry.errors import Error

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_state_dict_hooks",
)
# Set on the instance, where they hide the class's methods.
_METHODS = ("_apply", "__getstate__")


def _do_nothing(*arguments: Any) -> None:
    pass


class _Hook(functools.partial[Any]):
    """A module with a `__deepcopy__` of its own copies its hooks. The copies are inert."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        return _do_nothing


class _Method:
    """Stands for a method of one module. In a deep copy it is the class's again."""

    def __init__(self, module: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._module, self._name, self._function = module, name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = copy.deepcopy(self._module, memo)
        return functools.partial(getattr(type(twin), self._name), twin)


def is_attached(module: torch.nn.Module) -> bool:
    return any(isinstance(hook, _Hook) for hook in module._forward_hooks.values())


class StreamedBlock:
    """Tells the native streamer when a block runs. It holds no state of a pass."""

    def __init__(
        self,
        native: _C.Streamer,
        device: torch.device,
        index: int,
        module: torch.nn.Module,
        owner: object,
    ) -> None:
        self._owner = owner  # Streaming goes on for as long as the block lives.
        self._native, self._device, self._index, self._module = native, device, index, module
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self._streamed = {
            slot.name: slot.tensor
            for slot in weights.slots(module)
            if weights.is_streamed(slot.tensor)
        }
        self._composites = {n: t for n, t in self._streamed.items() if weights.wrappers(t)}
        self._note_contents()

    def attach(self) -> None:
        module, add = self._module, self._handles.append
        before, after = map(torch.compiler.disable, (self._before, self._after))
        add(module.register_forward_pre_hook(_Hook(before), prepend=True))
        add(module.register_forward_hook(_Hook(after), always_call=True))
        add(module.register_state_dict_post_hook(_Hook(self._to_host)))  # type: ignore[no-untyped-call]
        functions: list[Callable[..., Any]] = [self._apply, self._get_state]
        for name, function in zip(_METHODS, functions, strict=True):
            vars(module)[name] = _Method(module, name, function)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        for name in _METHODS:
            vars(self._module).pop(name, None)

    def _note_contents(self) -> None:
        self._tables = [
            table.values()
            for inner in self._module.modules()
            for table in (inner._parameters, inner._buffers, inner._modules)
        ]
        self._contents = list(itertools.chain.from_iterable(self._tables))

    def _check_contents(self) -> None:
        """A tensor that has joined the block is not streamed, so it has to be on the device."""
        contents = list(itertools.chain.from_iterable(self._tables))
        if len(contents) == len(self._contents) and all(
            map(operator.is_, contents, self._contents)
        ):
            return
        # torch.func.functional_call swaps tensors in, and then puts the streamed ones back.
        known = {*map(id, self._contents), *map(id, self._streamed.values())}
        for name, _, _, tensor in weights.slots(self._module):
            if id(tensor) in known or tensor.device == self._device:
                continue
            # A model may keep a buffer of its own on the CPU.
            if isinstance(tensor, torch.nn.Parameter) or name in self._streamed:
                raise Error(
                    f'"{self._index}.{name}" has been added or replaced since streaming began, and '
                    f"is on {tensor.device}; move it to {self._device}, or close the streamer "
                    "and stream the model again"
                )
        self._note_contents()

    def _before(self, module: torch.nn.Module, args: Any) -> None:
        if self._native.closed():
            return
        self._check_contents()
        for name, tensor in self._composites.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Error(
                    f'"{self._index}.{name}" is a tensor subclass, which cannot be trained while '
                    "it is streamed; freeze it, or give it to stream_weights in `keep`"
                )
        self._native.enter(self._index)

    def _after(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        tensors = []

        def note(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if _C.is_streamed(value) and value._base is None:
                    # The weight itself is about to show the host, and a view will not.
                    value = value.view_as(value)
                tensors.append(value)
            return value

        output = _tree.map_leaves(note, output)
        self._native.leave(self._index, tensors)
        return output

    def _to_host(self, module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Gives CPU tensors also in the middle of a pass, or after one that has failed."""
        if not self._native.any_shown():
            return

        def on_host(leaf: torch.Tensor) -> torch.Tensor:
            view = leaf.detach()
            _C.turn_to_host(view)
            return view

        for name, tensor in self._streamed.items():
            value = state.get(prefix + name)
            if isinstance(value, torch.Tensor) and value is not tensor:
                state[prefix + name] = weights.rebuild(value, on_host)

    def _apply(self, function: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
        """Leaves out the streamed weights when a conversion only moves them."""

        def convert(tensor: torch.Tensor) -> Any:
            if weights.is_streamed(tensor):
                probe = torch.empty([0] * max(tensor.dim(), 1), dtype=tensor.dtype, device="cpu")
                result = function(probe)
                moved = result.device == self._device and not result.is_cpu
                untouched = result is probe and (probe.is_inference() or probe._version == 0)
                if untouched or (moved and result.dtype == tensor.dtype):
                    return tensor
            return function(tensor)

        # Module._apply swaps a composite for another even if it has not changed.
        hidden = [s for s in weights.slots(self._module) if weights.wrappers(s.tensor)]
        hidden = [slot for slot in hidden if convert(slot.tensor) is slot.tensor]
        try:
            for slot in hidden:
                slot.table[slot.key] = None
            apply = type(self._module)._apply
            return apply(self._module, convert) if recurse else apply(self._module, convert, False)  # type: ignore[no-untyped-call]
        finally:
            for slot in hidden:
                slot.table[slot.key] = slot.tensor

    def _get_state(self) -> dict[str, Any]:
        """What `copy.deepcopy` and `pickle` see: the block with nothing attached."""
        state: dict[str, Any] = dict(type(self._module).__getstate__(self._module))  # type: ignore[no-untyped-call]
        ours = {handle.id for handle in self._handles}
        for name in _HOOK_TABLES:
            state[name] = type(state[name])(i for i in state[name].items() if i[0] not in ours)
        for name in _METHODS:
            state.pop(name, None)
        return state
