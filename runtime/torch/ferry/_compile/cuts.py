"""Chooses how much a graph's backward recomputes, given what PCIe and compression can take.

PyTorch's partitioner makes each candidate, from an `activation_memory_budget`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import custom_graph_pass
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ferry._compile import costs, lifetimes
from ferry._compile.scope import Target

# What compression leaves of 16-bit activations, and the memory traffic of a byte's round trip.
_COMPRESSED = 0.7
_CODEC_TRAFFIC = 3.6
# The share of forward for which copies run unnoticed.
_HIDDEN = 0.9
# The host's time for each saved tensor, unless all stay and the pass runs unmanaged. A first cut
# that just misses is made again. A later one leaves some of its room to be sure.
_MANAGING_SECONDS = 20e-6
_SURE_SHARE = 0.95
# Working tensors cannot move, and may differ from their estimate by this factor.
_WORKING_ERROR = 1.25
# What a GPU computes in the time that it takes to read a byte.
_FLOPS_PER_BYTE = 200
# With 0 the partitioner would keep nothing but the graph's inputs, not even those of its blocks.
_LEAST_BUDGET = 0.01
_BLOCK = re.compile(r".*?(\.\d+\b|\[\W?\d+\W?\])")


@dataclasses.dataclass
class Cut:
    """A graph as forward and backward. Forward returns `outputs` values, then what it saves."""

    forward: GraphModule
    backward: GraphModule
    outputs: int

    @property
    def returned(self) -> list[Node]:
        values: Any = self.forward.graph.output_node().args[0]
        return [node for node in values[: self.outputs] if isinstance(node, Node)]

    @property
    def saved(self) -> list[Node]:
        values: Any = self.forward.graph.output_node().args[0]
        return [node for node in values[self.outputs :] if costs.tensors_of(node)]

    @functools.cached_property
    def saved_bytes(self) -> int:
        """Of the tensors that forward makes."""
        inputs = costs.storages(self.forward.graph.find_nodes(op="placeholder"))
        return sum(size for key, size in costs.storages(self.saved).items() if key not in inputs)

    @functools.cached_property
    def working_bytes(self) -> int:
        return lifetimes.working_bytes(self.backward.graph)

    @property
    def most_working_bytes(self) -> float:
        return _WORKING_ERROR * self.working_bytes


class _Pricer:
    """Estimates the time of one graph's backward and of its moves, in seconds."""

    def __init__(self, usual: Cut, target: Target, repeats: float) -> None:
        self._target, self._repeats = target, repeats
        tensors = [tensor for node in usual.saved for tensor in costs.tensors_of(node)]
        self._rates = costs.Rates.of(next((t for t in tensors if t.is_cuda), tensors[0]).device)
        # The last block has no forward left to hide its copies behind.
        hidden = _HIDDEN * (1 - 1 / max(target.blocks, 4))
        forward = costs.seconds(usual.forward.graph, self._rates)
        self._pinned = 0.9 * target.pinned / repeats
        self._carried = min(hidden * forward * self._rates.pcie, self._pinned)
        # A block's input is the output of the one before it.
        self._input = max(costs.storages(usual.returned).values(), default=0) if repeats >= 2 else 0

    def _kept(self, cut: Cut) -> float:
        target = self._target
        room = target.room_beside(cut.working_bytes)
        share = (room - target.block_inputs - target.stem) / self._repeats
        return share + (self._input if target.block_inputs else 0)

    def free_bytes(self, cut: Cut) -> float:
        """How much of what forward makes can be saved at no cost."""
        return self._kept(cut) + self._carried - self._input

    def staying_bytes(self, cut: Cut) -> float:
        """How much of it can be saved with no move at all."""
        share = _SURE_SHARE if self._target.earlier_cuts else 1
        return share * self._kept(cut) - self._input

    def _chance_to_rest(self, cut: Cut) -> float:
        """A first cut that just misses by the estimate of its working tensors may fit after all."""
        if self._repeats < 2:
            return 0
        excess = (cut.saved_bytes - self.staying_bytes(cut)) * self._repeats
        if excess <= 0:
            return 1
        is_estimate = self._target.free is not None and not self._target.earlier_cuts
        error = cut.most_working_bytes - cut.working_bytes if is_estimate else 0
        return (1 - excess / error) / 2 if excess < error else 0

    def price(self, cut: Cut) -> float:
        rates, saved, kept = self._rates, cut.saved_bytes + self._input, self._kept(cut)
        excess = max(cut.saved_bytes - self.free_bytes(cut), 0)
        compressed = min(saved, excess / (1 - _COMPRESSED)) if self._target.compresses else 0
        # Compressed tensors pin room for spills.
        compressed *= saved - kept <= self._pinned
        late = excess - compressed * (1 - _COMPRESSED)
        # Moving more is no cure for these.
        impossible = max(-kept, 0) + max(saved - kept - self._pinned, 0)
        if self._target.free is not None:
            impossible += max(cut.most_working_bytes - self._target.free, 0)
        return (
            costs.seconds(cut.backward.graph, rates)
            + (1 - self._chance_to_rest(cut)) * len(cut.saved) * _MANAGING_SECONDS
            + compressed * _CODEC_TRAFFIC / rates.memory
            + (2 * late + 20 * impossible) / rates.pcie
        )


class _Solver(getattr(custom_graph_pass, "CustomKnapsackSolver", object)):  # type: ignore[misc]
    """Keeps the results that are dearest to recompute for their size, as far as they fit."""

    def __call__(
        self, sizes: list[float], joint: object, room: float, info: object, nodes: list[Node]
    ) -> tuple[list[int], list[int]]:
        def work(node: Node) -> int:
            read = sum(costs.storages(node.all_input_nodes).values())
            return costs.flops(node) or _FLOPS_PER_BYTE * read

        works = {i: work(node) for i, node in enumerate(nodes) if not costs.reduces_rows(node)}

        def worth(index: int) -> float:
            return float(f"{works[index] / sizes[index]:.6g}") if sizes[index] else math.inf

        def fill(order: Iterable[int]) -> list[int]:
            kept, left = [], room
            for index in sorted(order, key=worth, reverse=True):
                if sizes[index] <= left:
                    left -= sizes[index]
                    kept.append(index)
            return kept

        # Many products are worth the same, and then their order decides how much room is wasted.
        kept, other = fill(works), fill(reversed(works))
        if sum(works[i] for i in other) > 1.02 * sum(works[i] for i in kept):
            kept = other
        return kept, sorted(set(range(len(nodes))) - set(kept))

    def uuid(self) -> str:
        return __name__


def _keep_inputs_of_blocks(joint: GraphModule, classes: tuple[str, ...]) -> None:
    """Otherwise the first operation of backward might recompute the whole model at once.

    A block is an outermost numbered module, of one of `classes` if any are given.
    """

    def block_of(node: Node) -> str | None:
        for path, kind in node.meta.get("nn_module_stack", {}).values():
            if (match := _BLOCK.match(path)) and (
                not classes or getattr(kind, "__name__", "") in classes
            ):
                return match[0]
        return None

    for node in joint.graph.nodes:
        block = block_of(node)
        if block is not None and {block_of(user) for user in node.users} - {block, None}:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_decided(joint: GraphModule) -> bool:
    """Whether the program says itself what to recompute."""
    checkpointed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return torch._functorch.config.activation_memory_budget != 1 or any(
        "memory_budget" in node.meta or node.meta.get("recompute") in checkpointed
        for node in joint.graph.nodes
    )


def choose(joint: GraphModule, partition: Callable[[], Cut], target: Target, repeats: float) -> Cut:
    """The fastest cut of `joint`, which `partition` cuts by PyTorch's present settings."""
    decided = _is_decided(joint)
    usual = partition()
    if decided or not usual.saved_bytes:
        return usual
    pricer = _Pricer(usual, target, repeats)
    free = pricer.free_bytes(usual) / usual.saved_bytes
    staying = pricer.staying_bytes(usual) / usual.saved_bytes if repeats >= 2 else free
    if staying >= 1:
        return usual
    # A graph of one block may have numbered modules inside it, such as a shortcut's layers.
    _keep_inputs_of_blocks(joint, target.block_classes if repeats >= 2 else ())
    candidates = [usual]
    settings: Any = torch._functorch.config

    def try_budget(budget: float) -> None:
        with settings.patch(
            activation_memory_budget=budget,
            activation_memory_budget_solver=_Solver(),
            # The solver has its own estimates, and this estimator does nothing.
            activation_memory_budget_runtime_estimator="testing",
        ):
            candidates.append(partition())

    factors = (1.7, 1 / _COMPRESSED, 1.2, 1, 0.7) if free < 1 else ()
    shares = [*(free * factor for factor in factors), staying, 0.85 * staying]
    for budget in sorted({min(max(s, _LEAST_BUDGET), 0.99) for s in shares}, reverse=True):
        # The partitioner often saves less than it may.
        if budget * usual.saved_bytes < candidates[-1].saved_bytes:
            try_budget(budget)
    # There may be a cut between the best and its neighbours.
    best = min(candidates, key=pricer.price)
    if larger := [
        cut.saved_bytes for cut in candidates if cut.saved_bytes > 1.1 * best.saved_bytes
    ]:
        try_budget(0.97 * min(larger) / usual.saved_bytes)
    # A lean cut has more working tensors than the usual one, so none so far may be able to stay.
    is_leanest = best.saved_bytes == min(cut.saved_bytes for cut in candidates)
    enough = pricer.staying_bytes if is_leanest and repeats >= 2 else pricer.free_bytes
    if best.saved_bytes > max(enough(best), _LEAST_BUDGET * usual.saved_bytes):
        try_budget(0.97 * best.saved_bytes / usual.saved_bytes)
    return min(candidates, key=pricer.price)
