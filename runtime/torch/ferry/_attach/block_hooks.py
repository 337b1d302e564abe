"""The hooks on a model's blocks, most of which come off while compiled passes run unmanaged."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ferry._attach.hook import Hook

# Any hook slows a module's call, so only so many blocks always keep theirs.
_WATCHED_BLOCKS = 3


class BlockHooks:
    """Calls `enter` before each block, and `leave` after the last one of each list.

    Both get a name, whether the place is always watched, and the block's positional arguments.
    """

    def __init__(
        self,
        blocks: dict[str, nn.Module],
        enter: Callable[[str, bool, Any], None],
        leave: Callable[[str, bool, Any], None],
    ) -> None:
        self._hooks: list[tuple[RemovableHandle, Hook]] = []
        # A hook that has not run may be part of a graph, which would be compiled again without it.
        self._spare: set[int] = set()
        self._is_thin = False
        stride = math.ceil(len(blocks) / _WATCHED_BLOCKS)
        for index, (name, block) in enumerate(blocks.items()):
            self._add(block.register_forward_pre_hook, enter, name, index % stride == 0)
        # What follows the last block of a list is a block of its own.
        for parent, last in {name.rpartition(".")[0]: name for name in blocks}.items():
            self._add(blocks[last].register_forward_hook, leave, parent.rpartition(".")[0], False)

    def thin_out(self) -> None:
        if not self._is_thin:
            self._is_thin = True
            for index in [*self._spare]:
                self._hooks[index][0].remove()

    def restore(self) -> None:
        if self._is_thin:
            for handle, hook in self._hooks:
                if (hooks := handle.hooks_dict_ref()) is not None:
                    hooks[handle.id] = hook
            self._is_thin = False

    def close(self) -> None:
        self._spare.clear()
        while self._hooks:
            self._hooks.pop()[0].remove()

    def _add(self, register: Callable[[Hook], RemovableHandle], *bound: Any) -> None:
        hook = Hook(self._run, len(self._hooks), *bound)
        self._hooks.append((register(hook), hook))

    def _run(
        self, index: int, function: Callable[..., None], name: str, is_watched: bool, *call: Any
    ) -> None:
        if not is_watched:
            self._spare.add(index)
        function(name, is_watched, call[1])
