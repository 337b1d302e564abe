"""What some managed passes show of a model's blocks, for cutting its graphs again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ferry import _tree
from ferry._attach import structure


class Survey:
    """A pass counts only if it gets to the end of a list of blocks.

    Attributes:
        inputs: The bytes of each block's input in the latest pass.
        stem: What that pass saved before its first block.
        head: What it saved after its last.
        least_saved: What it would save if its blocks recomputed all that they can.
        most_saved: The most that any pass has held, which no `reset_peaks` clears.
        equal_passes: How many passes have had those inputs, or 0 once two have differed.
    """

    def __init__(self, saved_bytes: Callable[[], int]) -> None:
        self._saved_bytes = saved_bytes
        self.inputs: list[int] = []
        self.stem = self.head = self.least_saved = self.most_saved = self.equal_passes = 0
        self.is_open = False
        self._inputs: list[int] = []
        self._arguments: weakref.WeakValueDictionary[int, torch.Tensor]
        self._arguments = weakref.WeakValueDictionary()
        self._before = self._most = self._least = 0
        self._after: int | None = None

    @property
    def is_uneven(self) -> bool:
        return max(self.inputs, default=0) > 2 * min(self.inputs, default=0) > 0

    def begin(self) -> None:
        self.is_open, self._inputs, self._after = True, [], None

    def enter_block(self, arguments: Any) -> None:
        if not self._inputs:
            self._before = self._least = self._saved_bytes()
            self._arguments.clear()
        tensors = {id(tensor): tensor for tensor in _tree.tensors(arguments)}
        sizes = {key: structure.size_of([tensor]) for key, tensor in tensors.items()}
        self._inputs.append(max(sizes.values(), default=0))
        # What several blocks are given, such as a mask, is saved once.
        self._least += max((sizes[key] for key in sizes if key not in self._arguments), default=0)
        self._arguments.update(tensors)
        self._after = None

    def leave_blocks(self) -> None:
        self._after = self._most = self._saved_bytes()

    def leave_module(self) -> None:
        """Backward may have freed everything by the time that `Attachment.step` ends."""
        self._most = max(self._most, self._saved_bytes())
        self.most_saved = max(self.most_saved, self._most)

    def finish(self) -> None:
        if self.is_open and self._after is not None:
            is_equal = not self.inputs or (self.equal_passes and self._inputs == self.inputs)
            self.equal_passes = self.equal_passes + 1 if is_equal else 0
            self.inputs, self.stem, self.head = self._inputs, self._before, self._most - self._after
            self.least_saved = self._least + self.head
        self.is_open = False
