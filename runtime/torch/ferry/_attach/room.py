"""Decides when a pass can run unmanaged, which costs no time."""

from __future__ import annotations

from typing import Any

from torch import nn

from ferry._attach import structure
from ferry._attach.repeats import Repeats, shapes
from ferry._runtime import Runtime

# A pass runs unmanaged while it is expected to take, and has taken, no more than this share of the
# free memory. What it has saved by then cannot be moved.
_SHARE = 0.4


class Room:
    """What the managed passes of one runtime have shown."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._need = self.limit = 0
        self._inputs: dict[object, int] = {}
        self._start = 0
        self._is_ample = self._saw_blocks = False
        self._repeats = Repeats(runtime._policy.in_use)

    def update(self, stats: dict[str, Any]) -> None:
        """`stats` are those of the saved tensors."""
        idle = not (stats["offloaded_bytes"] or stats["recomputed_bytes"])
        measured = idle and stats["device_budget"] == "unlimited" and stats["planned_steps"] > 0
        self._need = stats["step_need_bytes"] if measured else 0
        self.limit = stats["memory_limit_bytes"]
        self._repeats.update(stats)

    def forget(self) -> None:
        """The next passes run other graphs than the measured ones."""
        self._need, self._repeats = 0, Repeats(self._runtime._policy.in_use)

    def note_managed(self, module: object, inputs: Any) -> None:
        elements = structure.elements(inputs)
        self._inputs[module] = min(self._inputs.get(module, elements), elements)

    def begin_pass(self, in_use: int) -> bool:
        """Returns whether a pass like the measured ones has room to spare, or is known to fit."""
        self._start = in_use
        runs_graphs = self._runtime._policy.runs_graphs()
        # Inside one large graph, no hook could notice that a pass takes more than before.
        may_rest = not self._runtime._has_scopes and (self._saw_blocks or not runs_graphs)
        self._saw_blocks = False
        self._is_ample = may_rest and 0 < self._need <= self._allowance()
        is_repeat = may_rest and runs_graphs and self._repeats.begin(in_use)
        return self._is_ample or is_repeat

    def suffices_for(self, module: nn.Module, inputs: Any) -> bool:
        """Whether that holds for these inputs. Attention may grow with their square."""
        if self._repeats.is_open and self._repeats.reach((module, module.training, shapes(inputs))):
            return True
        if not self._is_ample or module not in self._inputs:
            return False
        growth = max(structure.elements(inputs) / max(self._inputs[module], 1), 1)
        return self._need * growth**2 <= self._allowance() and self._is_still_ample()

    def remains(self, block: str, is_watched: bool) -> bool:
        self._saw_blocks = True
        return (is_watched and self._repeats.reach(block)) or self._is_still_ample()

    def end_pass(self) -> None:
        self._repeats.end()

    def _is_still_ample(self) -> bool:
        return self._is_ample and self._runtime._policy.in_use() - self._start <= self._allowance()

    def _allowance(self) -> float:
        return _SHARE * (self.limit - self._start)
