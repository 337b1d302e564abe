"""Makes a graph's backward accumulate each gradient as it comes.

See Note [Accumulating inside a graph].
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ferry._compile import costs, moves
from ferry._compile.cuts import Cut

_ferry: Any = torch.ops.ferry
_fallback: Any = lowering.fallback_handler
_ACCUMULATE = _ferry.accumulate.default


def _like(
    gradient: torch.Tensor, weight: torch.Tensor, index: int, strides: list[int]
) -> torch.Tensor:
    return gradient.new_empty_strided(gradient.shape, strides)


def _lower(gradient: Any, weight: Any, index: int, strides: list[int]) -> Any:
    # The operator may return its argument.
    moves.forbid_reuse()
    gradient = ir.ExternKernel.require_exact_strides(gradient, strides)
    return _fallback(_ACCUMULATE, add_to_fallback_set=False)(gradient, weight, index, strides)


torch.library.register_fake(_ACCUMULATE, _like)
lowering.add_needs_realized_inputs(_ACCUMULATE)
lowering.register_lowering(_ACCUMULATE, type_promotion_kind=None)(_lower)


def _start(node: Node) -> object:
    """Where a node's tensor begins, or None if it has none with fixed sizes."""
    value: Any = node.meta.get("val")
    if not torch.is_tensor(value) or value.layout != torch.strided or has_free_symbols(value):
        return None
    return costs.storage_of(value), value.storage_offset()


def accumulate_early(cut: Cut) -> None:
    """It does so for the large inputs that backward is given anyway, as the weights of products."""
    graph = cut.backward.graph
    inputs = {
        node.meta.get("desc"): node for node in cut.forward.graph.find_nodes(op="placeholder")
    }
    tensors = [
        node
        for node in cut.forward.graph.find_nodes(op="placeholder")
        if torch.is_tensor(node.meta.get("val"))
    ]
    given = {_start(node): node for node in graph.find_nodes(op="placeholder") if _start(node)}
    output = graph.output_node()
    results: Any = output.args[0]
    results = list(results)
    for index, (node, role) in enumerate(zip(results, output.meta["desc"], strict=True)):
        source = inputs.get(role.grad_of) if hasattr(role, "grad_of") else None
        weight = given.get(_start(source)) if source else None
        if weight is None or node is None or node.op == "placeholder" or not _start(node):
            continue
        if costs.size_of([node]) >= moves.LEAST_BYTES:
            gradient = node.meta["val"]
            strides = list(gradient.stride())
            with graph.inserting_after(node), gradient.fake_mode:
                arguments = (tensors.index(source), strides)
                value = _like(gradient, gradient, *arguments)
                results[index] = moves.call(graph, value, _ACCUMULATE, node, weight, *arguments)
    output.args = (tuple(results),)
    cut.backward.recompile()
