"""Recompute functions: cheap calls whose results Ferry may compute again instead of keeping."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch

from ferry import _C, _tree
from ferry.errors import Error, InvalidArgumentError

_Marked = TypeVar("_Marked", bound=Callable[..., Any])
is_replaying = contextvars.ContextVar("is_replaying", default=False)


def recompute(module_or_function: _Marked) -> _Marked:
    """Lets Ferry keep a call's arguments in place of its results, and repeat it in backward.

    The results are what the call returns, whichever operation saves that later, and what autograd
    saves during it. It is meant for norms and activation functions. A module is changed in place
    and returned; a function is wrapped. Outside `Runtime.saved_tensors` both run as before.

    The call must be deterministic, and depend only on its arguments, its module's parameters and
    buffers, and PyTorch's random generators. One that modifies an argument or a buffer is refused,
    and backward raises if a repeated call gives another result.
    """
    if isinstance(module_or_function, torch.nn.Module):
        module = module_or_function
        if getattr(module.forward, "func", None) is not _call:
            marked = functools.partial(_call, module.forward, module)
            module.forward = functools.update_wrapper(marked, module.forward)
        return cast(_Marked, module)
    if isinstance(module_or_function, type) or not callable(module_or_function):
        raise TypeError(f"recompute takes a module or a function, not {module_or_function!r}")
    function = module_or_function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # It may be a module's method, bound or not.
        owner = getattr(function, "__self__", args[0] if args else None)
        module = owner if isinstance(owner, torch.nn.Module) else None
        return _call(function, module, *args, **kwargs)

    return cast(_Marked, wrapper)


def _accelerator() -> tuple[str, Any] | None:
    """The GPU's device type and its module, such as `torch.cuda`, if the program uses one."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device)
    return (device.type, module) if module.is_initialized() else None


def _active_saver() -> _C.Saver | None:
    """The saver whose hooks are innermost. Those of a checkpoint or a recompute call hide it."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    return _C.innermost_saver()


def _call(
    function: Callable[..., Any], module: torch.nn.Module | None, /, *args: Any, **kwargs: Any
) -> Any:
    saver = _active_saver()
    if saver is None:
        return function(*args, **kwargs)
    leaves = _tree.leaves((args, kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    # A subclass may compute differently, and would come back as a plain tensor.
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in inputs):
        return function(*args, **kwargs)

    replay = _Replay(function, module, (args, kwargs), leaves)
    recording = saver.record(inputs, replay)
    with torch.autograd.graph.saved_tensors_hooks(recording.pack_hook(), _C.unpack_hook):
        outputs = function(*args, **kwargs)
    replay.end_first_call()
    recording.finish(_tree.tensors(outputs))
    return outputs


class _Slot:
    """Stands for a tensor argument, which a replay must not keep alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.requires_grad = tensor.requires_grad


class _ModuleState(NamedTuple):
    """What a module's result depends on besides its arguments."""

    training: list[bool]
    tensors: list[tuple[str, torch.Tensor, int]]

    @classmethod
    def of(cls, module: torch.nn.Module | None) -> _ModuleState:
        state = cls([], [])
        for part in () if module is None else module.modules():
            state.training.append(part.training)
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                if tensor is not None:
                    state.tensors.append((name, tensor, tensor._version))
        return state

    def change(self, now: _ModuleState) -> str | None:
        if self.training != now.training:
            return "its training mode"
        if len(self.tensors) != len(now.tensors):
            return "its parameters or buffers"
        for (name, old, old_version), (_, new, version) in zip(
            self.tensors, now.tensors, strict=True
        ):
            if old is not new or old_version != version:
                return f'its tensor "{name}"'
        return None


def _generators(leaves: list[Any]) -> list[torch.Generator]:
    found = [torch.default_generator]
    found += [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
    if gpu := _accelerator():
        kind, module = gpu
        devices = [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
        indices = [module.current_device(), *(d.index for d in devices if d.type == kind)]
        found += [module.default_generators[index] for index in indices]
    return list(dict.fromkeys(found))


class _Replay:
    """Repeats one call as it first ran, and returns all that it saved and returned."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: torch.nn.Module | None,
        arguments: Any,
        leaves: list[Any],
    ) -> None:
        self._function, self._module = function, module
        for part in () if module is None else module.modules():
            # These update their buffers without raising the version.
            if part.training and getattr(part, "track_running_stats", False):
                raise self._stateful("its running statistics")
        self._module_state = _ModuleState.of(module)
        self._arguments = _tree.map_leaves(
            lambda leaf: _Slot(leaf) if isinstance(leaf, torch.Tensor) else leaf, arguments
        )
        gpu = _accelerator()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in (("cpu", gpu[0]) if gpu else ("cpu",))
        ]
        self._random = [(generator, generator.get_state()) for generator in _generators(leaves)]

    @property
    def _name(self) -> str:
        if self._module is not None:
            return type(self._module).__name__
        return str(getattr(self._function, "__qualname__", self._function))

    def _stateful(self, what: str) -> Error:
        return InvalidArgumentError(
            f"{self._name} was given to ferry.recompute, but a call changes {what}, so it cannot "
            "be repeated; do not recompute it"
        )

    def end_first_call(self) -> None:
        if change := self._module_state.change(_ModuleState.of(self._module)):
            raise self._stateful(change)
        self._random = [(g, old) for g, old in self._random if not torch.equal(old, g.get_state())]

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if change := self._module_state.change(_ModuleState.of(self._module)):
            raise Error(
                f"{self._name} was given to ferry.recompute, but {change} changed between forward "
                "and backward; run backward first, or do not recompute it"
            )
        remaining = iter(inputs)
        args, kwargs = _tree.map_leaves(
            lambda leaf: (
                next(remaining).detach().requires_grad_(leaf.requires_grad)
                if isinstance(leaf, _Slot)
                else leaf
            ),
            self._arguments,
        )
        saved: list[torch.Tensor] = []

        def collect(tensor: torch.Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        hooks = torch.autograd.graph.saved_tensors_hooks(collect, saved.__getitem__)
        with self._as_at_first(), torch.enable_grad(), hooks:
            outputs = self._function(*args, **kwargs)
        return saved + [tensor.detach() for tensor in _tree.tensors(outputs)]

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(is_replaying.reset, is_replaying.set(True))
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for generator, state in self._random:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield
