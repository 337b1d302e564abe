"""What a model's compiled graphs are cut for, and when they are cut again."""

from __future__ import annotations

from typing import Any

from torch import nn

from ferry._attach import structure
from ferry._attach.repeats import moved_bytes
from ferry._attach.survey import Survey
from ferry._compile import scope
from ferry._compile.scope import Target, coarsely
from ferry._runtime import Runtime

# Cutting graphs again means compiling them again, so it takes a large change, and is rare.
_MAX_RECUTS = 3
_GROWTH_TO_RECUT = 0.2
_SHARE_TO_RECUT = 0.4
# Blocks that save so little more than fits are cut once more, so that they can run unmanaged.
# Only passes that repeat can, so the surveyed ones must all have had one size.
_NEAR_MISS = 1.15
_STEADY_PASSES = 4
# Blocks that save little more than their inputs have no leaner cut.
_LEANEST = 1.1


class Targets:
    """Decides what compiled graphs are cut for.

    The first guess is all that the limit leaves. It is revised if optimizer state or gradients
    come to take a good part of that, or if logits outside the graphs turn out to. Blocks share it
    by their weights at first, and by their inputs once those have turned out to differ.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._target: Target | None = None
        self._recuts = self._in_use_at_cut = self._most_in_use = self._moved = self._over = 0
        self._most_excess = 0
        self._ceiling: int | None = None
        self._largest_batches: dict[object, int] = {}
        self.survey = Survey(lambda: runtime._policy.counts()[3])

    def begin_pass(self, in_use: int) -> None:
        self.survey.finish()
        self._most_in_use = max(self._most_in_use, in_use)

    def end_pass(self) -> None:
        """The program may call `reset_peaks` before the next `update`."""
        if self.survey.is_open and self._runtime._policy.runs_graphs():
            excess = self._runtime.stats()["saved_tensors"]["peak_excess_bytes"]
            self._most_excess = max(self._most_excess, excess)

    def note_batch(self, module: object, inputs: Any) -> None:
        """Tells the open scope how its batch compares with the largest so far."""
        elements = max(structure.elements(inputs), 1)
        largest = self._largest_batches[module] = max(
            self._largest_batches.get(module, 0), elements
        )
        if (active := scope.current()) is not None and active.batch_share is None:
            active.batch_share = elements / largest

    def update(self, model: nn.Module, stats: dict[str, Any]) -> Target | None:
        """Returns None if Ferry is not to recompute."""
        policy = self._runtime._policy
        room, saved = policy.room(), stats["saved_tensors"]
        if self._ceiling is None:
            self._ceiling = room + self._most_in_use
        moved = moved_bytes(saved)
        has_moved, self._moved = moved > self._moved, moved
        over = saved["steps_over_limit"]
        went_over, self._over = over > self._over, over
        is_measured = saved["step_need_bytes"] > 0
        has_limit = saved["memory_limit_bytes"] > 0
        if saved["recompute"] != "AUTO" or not (has_limit or saved["device_budget"] != "unlimited"):
            return None
        if self._target is not None and policy.runs_graphs():
            if not is_measured or self._recuts == _MAX_RECUTS:
                return self._target
            live = max(saved["peak_live_bytes"], self.survey.most_saved)
            # The tensors of Inductor's CUDA graphs cannot move, so only a leaner cut can help.
            excess = max(saved["peak_excess_bytes"], self._most_excess)
            is_stuck = went_over and excess > (live - room) / 2
            if has_limit and has_moved and self._is_near_miss(room, live):
                room = min(room, live)
            elif not self._is_outdated(self._target, room, live, is_stuck):
                return self._target
            self._recuts += 1
        self._in_use_at_cut = self._most_in_use
        pinned = stats["pinned_pool"]["limit_bytes"]
        compresses = saved["compression"] == "LOSSLESS"
        blocks = [block for _, block in structure.blocks(model)]
        weights = sum(structure.size_of(block.parameters()) for block in blocks)
        calls = max(len(blocks), len(self.survey.inputs))
        self._target = Target(
            coarsely(room - self.survey.head),
            coarsely(self._ceiling - self._most_in_use) if has_limit else None,
            coarsely(pinned),
            compresses,
            calls,
            tuple(sorted({type(block).__name__ for block in blocks})),
            weights * calls // max(len(blocks), 1),
            coarsely(sum(self.survey.inputs)) if self.survey.is_uneven else 0,
            coarsely(self.survey.stem),
            self._recuts,
        )
        return self._target

    def _is_near_miss(self, room: int, live: int) -> bool:
        is_steady = self.survey.equal_passes >= _STEADY_PASSES
        return is_steady and not self._recuts and room / _NEAR_MISS < live < room * _NEAR_MISS

    def _is_outdated(self, target: Target, room: int, live: int, is_stuck: bool) -> bool:
        # The cut has allowed for the graph's own working tensors, among which may be the logits.
        expected = target.room_beside(self._runtime._policy.graph_working_bytes())
        is_tighter = (
            self._most_in_use - self._in_use_at_cut > _GROWTH_TO_RECUT * target.room
            or room < _SHARE_TO_RECUT * expected
        )
        can_shrink = live > _LEANEST * self.survey.least_saved
        must_move = (is_tighter or is_stuck) and can_shrink and room < min(target.room, live)
        is_unfair = self.survey.is_uneven and not target.block_inputs and live > room / 8
        runs_blocks_again = len(self.survey.inputs) > target.blocks and room < live
        return must_move or is_unfair or runs_blocks_again
