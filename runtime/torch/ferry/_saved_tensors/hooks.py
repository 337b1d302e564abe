"""The context that puts autograd's saved tensors under a policy."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeAlias, get_args

import torch

from ferry import _C
from ferry._compile import scope as compile_scope
from ferry.errors import InvalidArgumentError

# In the order of FerryPlacement.
Placement: TypeAlias = Literal["auto", "keep", "offload", "exclude"]
_PLACEMENTS = get_args(Placement)


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """What `Runtime.saved_tensors` returns. It may be entered any number of times.

    Backward may run inside it or after it.
    """

    def __init__(self, policy: _C.Policy, resident: Iterable[torch.Tensor]) -> None:
        self._policy, self._saver = policy, _C.Saver(policy, list(resident))
        self._target: compile_scope.Target | None = None
        super().__init__(self._saver.pack_hook(), _C.unpack_hook)

    __enter__ = _C.enter_saving
    __exit__ = _C.exit_saving

    def _begin_graphs(self) -> tuple[object, object] | None:
        return compile_scope.begin(self._policy, self.pack_hook, self._target)

    def _end_graphs(self) -> None:
        compile_scope.end(self.pack_hook)


def is_building_graphs(device_index: int) -> bool:
    """Whether `torch.compile` is warming up or recording CUDA graphs. The pack hook asks."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch._C._is_key_in_tls("tree_manager_containers"):
        return False
    manager = trees.get_manager(device_index, create_if_none_exists=False)
    return manager is not None and bool(manager.in_warmup or manager.in_recording)


def call_after_backward(function: Callable[[], None]) -> None:
    """Has the backward pass that is running, if there is one, end with `function`."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(function)


@contextlib.contextmanager
def scope(policy: _C.Policy, tag: str, placement: Placement) -> Iterator[None]:
    if placement not in _PLACEMENTS:
        raise InvalidArgumentError(f"the placement {placement!r} is not one of {_PLACEMENTS}")
    native = _C.Scope(policy, tag, _PLACEMENTS.index(placement))
    try:
        yield
    finally:
        native.close()
