"""Tells the compiler, for the length of a forward pass, which memory its graphs have to fit."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ferry import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def coarsely(size: float) -> int:
    """Rounds down by up to 1%, so that runs which differ slightly compile the same graphs."""
    return int(2 ** (math.floor(64 * math.log2(size)) / 64)) if size >= 1 else 0


@dataclasses.dataclass(frozen=True)
class Target:
    """All that decides how graphs are cut. It holds no measured time, so that runs repeat.

    Attributes:
        room: The bytes for what a step saves up to the end of its last block.
        free: The bytes for that and the working tensors of a graph's backward together, or None
            under a budget, which does not count those.
        pinned: The limit on pinned memory.
        blocks: How many a pass runs, such as a transformer's layers.
        block_classes: The names of their classes.
        block_weights: The bytes of all their parameters.
        block_inputs: The bytes of all their inputs if those differ in size, and otherwise 0.
        stem: What is saved before the first block, once that is known.
        earlier_cuts: How often the model's graphs have been cut before.
    """

    room: int
    free: int | None
    pinned: int
    compresses: bool
    blocks: int
    block_classes: tuple[str, ...]
    block_weights: int
    block_inputs: int
    stem: int
    earlier_cuts: int

    def scaled(self, share: float) -> Target:
        """For a batch of that share of the size."""
        names = ("room", "free", "pinned", "block_inputs", "stem")
        sizes = {name: getattr(self, name) for name in names}
        changes: dict[str, Any] = {name: size and int(share * size) for name, size in sizes.items()}
        return dataclasses.replace(self, **changes)

    def room_beside(self, working: int) -> int:
        return self.room if self.free is None else min(self.room, self.free - working)

    def repeats(self, weights: int, activations: float) -> float:
        """How many graphs share the room, judging by the bytes of one's weights and input."""
        if self.block_inputs:
            return max(self.block_inputs / max(activations, 1), 1)
        return max(min(self.block_weights / max(weights, 1), self.blocks), 1)


def run_uncompiled(function: _Function) -> _Function:
    """Makes a function run as it is when the compiler would otherwise start a graph at it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _identity() -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    graph.output(graph.placeholder("tensor"))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


@functools.cache
def _marking_unpack() -> torch.fx.GraphModule:
    unpack = _identity()
    _C.set_marking_unpack(unpack)
    return unpack


@functools.cache
def _marking_pack(target: Target) -> torch.fx.GraphModule:
    """See Note [Marking hooks]. Guards compare its address, so it lives for good."""
    return _identity()


def _graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


class Scope:
    """One forward pass.

    Attributes:
        target: None if graphs keep PyTorch's own cut.
        batch_share: The size of its batch over that of the largest so far, if that is known.
        hooks: The saved-tensor hooks that go on top of Ferry's, if any do.
    """

    def __init__(self, policy: _C.Policy, pack: object, target: Target | None) -> None:
        self._policy, self.target = policy, target
        self.batch_share: float | None = None
        self.hooks = (_marking_pack(target), _marking_unpack()) if target else None
        self._pack, self._top = pack, self.hooks[0] if self.hooks else pack
        self._graphs = _graphs_compiled()

    def room(self) -> int:
        """The bytes that saved tensors may take."""
        return self.target.room if self.target else coarsely(self._policy.room())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_thread = _Thread()
# Where Inductor's setting is the process's, the last scope to close on any thread takes it back.
_open: weakref.WeakSet[Scope] = weakref.WeakSet()
_lock = threading.RLock()


def current() -> Scope | None:
    """The scope whose hooks are innermost. Those of a checkpoint, say, hide it."""
    autograd: Any = torch._C._autograd
    hooks = _thread.scopes and autograd._top_saved_tensors_default_hooks(True)
    return _thread.scopes[-1] if hooks and hooks[0] is _thread.scopes[-1]._top else None


def begin(policy: _C.Policy, pack: object, target: Target | None) -> tuple[object, object] | None:
    """Opens a scope for Ferry's hook `pack`, if the compiler is loaded. Returns its `hooks`."""
    if "torch._inductor.config" not in sys.modules or "torch._dynamo" not in sys.modules:
        return None
    from ferry._compile.partitioner import Partitioner

    autograd: Any = torch._C._autograd
    if not autograd._top_saved_tensors_default_hooks(True):
        _thread.scopes.clear()  # Ctrl-C has left them open.
    scope = Scope(policy, pack, target)
    _thread.scopes.append(scope)
    config: Any = torch._inductor.config
    with _lock:
        _open.add(scope)
        installed = config.custom_partitioner_fn
        if not isinstance(installed, Partitioner):
            config.custom_partitioner_fn = installed = Partitioner(installed)
        # The graphs of earlier cuts would use up the limit, and blocks would then run eagerly.
        if target is not None and target.earlier_cuts and installed.recompile_limit is None:
            installed.recompile_limit = torch._dynamo.config.recompile_limit
            torch._dynamo.config.recompile_limit *= 1 + target.earlier_cuts
    return scope.hooks


def end(pack: object) -> None:
    """Closes its latest scope, and any that Ctrl-C has left open inside that."""
    scope = next((scope for scope in reversed(_thread.scopes) if scope._pack is pack), None)
    if scope is None:
        return
    del _thread.scopes[_thread.scopes.index(scope) :]
    config: Any = torch._inductor.config
    with _lock:
        _open.discard(scope)
        installed = config.custom_partitioner_fn
        # Newer versions of PyTorch keep a setting for each thread.
        override = config._config["custom_partitioner_fn"].user_override
        if not (_thread.scopes if isinstance(override, contextvars.ContextVar) else _open):
            if (limit := getattr(installed, "recompile_limit", None)) is not None:
                torch._dynamo.config.recompile_limit = limit
            config.custom_partitioner_fn = getattr(installed, "replaced", installed)
    if _graphs_compiled() != scope._graphs:
        scope._policy.note_compilation()
