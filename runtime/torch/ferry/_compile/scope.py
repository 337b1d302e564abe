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

    @functools.cached_property
    def hooks(self) -> tuple[object, object]:
        """The saved-tensor hooks that mark the graphs which are cut for it."""
        return _marking_pack(self), _marking_unpack()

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


class Scope:
    """One forward pass.

    Attributes:
        target: None if graphs keep PyTorch's own cut.
        batch_share: The size of its batch over that of the largest so far, if that is known.
    """

    batch_share: float | None = None

    def __init__(self, policy: _C.Policy, pack: object, target: Target | None, graphs: int) -> None:
        self._policy, self.target, self._pack, self._graphs = policy, target, pack, graphs

    def room(self) -> int:
        """The bytes that saved tensors may take."""
        return self.target.room if self.target else coarsely(self._policy.room())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_thread = _Thread()
_autograd: Any = torch._C._autograd


class _Compiler:
    """The compiler's settings. Every pass changes them, so what it needs is looked up once."""

    def __init__(self) -> None:
        from ferry._compile.partitioner import Partitioner

        self._partitioner = Partitioner
        self._config: Any = torch._inductor.config
        self.counters = torch._dynamo.utils.counters
        # Newer versions of PyTorch keep a setting for each thread.
        override = self._config._config["custom_partitioner_fn"].user_override
        self._is_shared = not isinstance(override, contextvars.ContextVar)

    def adopt(self, scope: Scope) -> None:
        with _lock:
            if self._is_shared:
                _open.add(scope)
            installed = self._config.custom_partitioner_fn
            if type(installed) is not self._partitioner:
                self._config.custom_partitioner_fn = installed = self._partitioner(installed)
            # The graphs of earlier cuts would use up the limit, and blocks would then run eagerly.
            if scope.target and scope.target.earlier_cuts and installed.recompile_limit is None:
                installed.recompile_limit = torch._dynamo.config.recompile_limit
                torch._dynamo.config.recompile_limit *= 1 + scope.target.earlier_cuts

    def release(self, scope: Scope) -> None:
        with _lock:
            _open.discard(scope)
            installed = self._config.custom_partitioner_fn
            is_needed = _open if self._is_shared else _thread.scopes
            if not is_needed and type(installed) is self._partitioner:
                if installed.recompile_limit is not None:
                    torch._dynamo.config.recompile_limit = installed.recompile_limit
                self._config.custom_partitioner_fn = installed.replaced


_compiler = functools.cache(_Compiler)
# Where Inductor's setting is the process's, the last scope to close on any thread takes it back.
_open: weakref.WeakSet[Scope] = weakref.WeakSet()
_lock = threading.RLock()


def current() -> Scope | None:
    """The scope whose hooks are innermost. Those of a checkpoint, say, hide it."""
    if not (hooks := _thread.scopes and _autograd._top_saved_tensors_default_hooks(True)):
        return None
    scope = _thread.scopes[-1]
    return scope if hooks[0] is (scope.target.hooks[0] if scope.target else scope._pack) else None


def begin(policy: _C.Policy, pack: object, target: Target | None) -> tuple[object, object] | None:
    """Opens a scope for Ferry's hook `pack`, if the compiler is loaded.

    Returns the saved-tensor hooks that go on top of Ferry's, if any do.
    """
    if "torch._inductor.config" not in sys.modules or "torch._dynamo" not in sys.modules:
        return None
    compiler, scopes = _compiler(), _thread.scopes
    if scopes and not _autograd._top_saved_tensors_default_hooks(True):
        scopes.clear()  # Ctrl-C has left them open.
    scopes.append(Scope(policy, pack, target, compiler.counters["stats"]["unique_graphs"]))
    compiler.adopt(scopes[-1])
    return target.hooks if target else None


def end(pack: object) -> None:
    """Closes its latest scope, and any that Ctrl-C has left open inside that."""
    scopes = _thread.scopes
    for scope in reversed(scopes):
        if scope._pack is pack:
            del scopes[scopes.index(scope) :]
            compiler = _compiler()
            compiler.release(scope)
            if compiler.counters["stats"]["unique_graphs"] != scope._graphs:
                scope._policy.note_compilation()
            return
