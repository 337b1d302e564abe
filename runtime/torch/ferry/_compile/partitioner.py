"""The partitioner that Inductor calls to split a step's graph into forward and backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files

from ferry._compile import scope

if TYPE_CHECKING:
    from ferry._compile.cuts import Cut

_SOURCES = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))


class Partitioner(CustomPartitionerFn):
    """Acts for the thread's scope. Other threads get what they would without it.

    Args:
        replaced: The program's own partitioner, if it has one. Its cut is kept.
    """

    def __init__(self, replaced: CustomPartitionerFn | None) -> None:
        self.replaced: Any = replaced
        self.recompile_limit: int | None = None  # The program's own, while a scope has raised it.

    def __call__(
        self, gm: torch.fx.GraphModule, joint_inputs: Sequence[object], **keywords: Any
    ) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
        from torch._functorch.partitioners import (
            min_cut_rematerialization_partition,
        )

        from ferry._compile import costs, cuts, gradients, moves

        def partition() -> cuts.Cut:
            function = self.replaced or min_cut_rematerialization_partition
            forward, backward = function(gm, joint_inputs, **keywords)
            return cuts.Cut(forward, backward, keywords["num_fwd_outputs"])

        active = scope.current()
        target = active.target if active else None
        inputs = gm.graph.find_nodes(op="placeholder")
        # A graph with dynamic shapes will also serve the longest batches.
        is_dynamic = any(isinstance(node.meta.get("val"), torch.SymInt) for node in inputs)
        share = (active.batch_share or 1) if active and is_dynamic else 1
        target = target.scaled(share) if target else None
        weights = [inputs[i] for i in keywords.get("static_lifetime_input_indices") or ()]
        others = [node for node in inputs if node not in weights]
        repeats = target.repeats(costs.size_of(weights), _activation_bytes(others)) if target else 1
        # The memory of Inductor's CUDA graphs cannot leave, so recompute has to do it all.
        if target is not None and config.triton.cudagraphs:
            target = dataclasses.replace(target, pinned=0, compresses=False)
        if target is not None and self.replaced is None:
            cut = cuts.choose(gm, partition, target, repeats)
        else:
            cut = partition()
        may_move = not (config.triton.cudagraphs or config.cpp_wrapper)
        if active is not None and may_move:
            if is_too_large := _is_too_large(cut, active, target, repeats):
                moves.insert(cut, int(cut.most_working_bytes / share))
            if is_too_large or (repeats < 2 and costs.size_of(weights) > active.room() / 4):
                gradients.accumulate_early(cut)
        return cut.forward, cut.backward

    def uuid(self) -> Any:
        own = self.replaced.uuid() if self.replaced else ""
        active = scope.current()
        if own is None or active is None:
            return own
        return (
            own,
            get_hash_for_files(_SOURCES),
            repr(active.target),
            active.room(),
            active.batch_share,
        )


def _activation_bytes(placeholders: list[torch.fx.Node]) -> float:
    """The mean of the two largest, which for a block are its input and its output's gradient."""
    from ferry._compile import costs

    return sum(sorted(costs.size_of([node]) for node in placeholders)[-2:]) / 2


def _is_too_large(
    cut: Cut, active: scope.Scope, target: scope.Target | None, repeats: float
) -> bool:
    """Whether what a graph saves may not fit all at once, as it must if it leaves at the end."""
    if target is None:
        return cut.saved_bytes > active.room()
    # A whole model needs the rest of the room for gradients, the loss and longer batches.
    if repeats < 2 and target.free is not None:
        return cut.saved_bytes > target.room / 4
    return cut.saved_bytes > target.room_beside(cut.working_bytes)
