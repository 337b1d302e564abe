"""Decides when a step has so much room that it can run with no hooks at all."""

from __future__ import annotations

from typing import Any

import torch

from ferry._runtime import Runtime

# A pass runs unmanaged while it is expected to take, and has taken, no more than this share of the
# free memory. What it has saved by then cannot be moved.
_SHARE = 0.4


def _elements(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel()
    if isinstance(value, dict):
        value = tuple(value.values())
    return sum(map(_elements, value)) if isinstance(value, tuple | list) else 0


class Room:
    """What the managed passes of one runtime have shown."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._need = self.limit = 0
        self._inputs: dict[object, int] = {}
        self._start = 0

    def update(self, stats: dict[str, Any]) -> None:
        """`stats` are those of the saved tensors."""
        idle = not (stats["offloaded_bytes"] or stats["recomputed_bytes"])
        measured = idle and stats["device_budget"] == "unlimited" and stats["planned_steps"] > 0
        self._need = stats["step_need_bytes"] if measured else 0
        self.limit = stats["memory_limit_bytes"]

    def note_managed(self, module: object, inputs: Any) -> None:
        elements = _elements(inputs)
        self._inputs[module] = min(self._inputs.get(module, elements), elements)

    def begin_pass(self, in_use: int) -> bool:
        """Returns whether a pass like the measured ones has room to spare."""
        self._start = in_use
        return 0 < self._need <= self._allowance()

    def suffices_for(self, module: object, inputs: Any) -> bool:
        """Whether that holds for these inputs. Attention may grow with their square."""
        if module not in self._inputs:
            return False
        growth = max(_elements(inputs) / max(self._inputs[module], 1), 1)
        return self._need * growth**2 <= self._allowance() and self.remains()

    def remains(self) -> bool:
        return self._runtime._policy.in_use() - self._start <= self._allowance()

    def _allowance(self) -> float:
        return _SHARE * (self.limit - self._start)
