"""Estimates of a graph's time and of its tensors' sizes from its shapes alone."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

# By compute capability, what a multiprocessor's tensor cores do in a cycle with 16-bit numbers.
_FLOPS_PER_CYCLE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
_SUSTAINED_HERTZ = 1.3e9
# Where the two matrices begin among each product's arguments. PyTorch's own counter is not used,
# because it refuses grouped-query attention and knows no grouped products.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}


@dataclasses.dataclass(frozen=True)
class Rates:
    """A card's nominal speeds, in operations or bytes a second. The defaults stand for a CPU."""

    half_flops: float = 1e12
    float_flops: float = 1e12
    memory: float = 1e11
    pcie: float = 2e9

    @classmethod
    def of(cls, device: torch.device) -> Rates:
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        cycles = card.multi_processor_count * _SUSTAINED_HERTZ
        half = cycles * _FLOPS_PER_CYCLE.get((card.major, card.minor), 1024)
        has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return cls(
            half_flops=half,
            float_flops=half / 2 if has_tf32 else 256 * cycles,
            memory=0.9 * 2e3 * card.memory_clock_rate * card.memory_bus_width / 8,
            pcie=48e9 if card.major >= 9 else 24e9,
        )


def _hint(size: int | torch.SymInt) -> int:
    """A size as it is in this call, with no guard on it. One that depends on data counts as 0."""
    return size if isinstance(size, int) else size.node.hint or 0


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if torch.is_tensor(value)]


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def storages(nodes: list[Node]) -> dict[StorageWeakRef, int]:
    """The distinct storages of some nodes' values, with their sizes."""
    return {
        storage_of(tensor): _hint(tensor.untyped_storage().nbytes())
        for node in nodes
        for tensor in tensors_of(node)
        if tensor.layout == torch.strided
    }


def size_of(nodes: list[Node]) -> int:
    """The bytes of their elements, however large the buffers are that those lie in."""
    return sum(_hint(t.numel()) * t.element_size() for node in nodes for t in tensors_of(node))


def _shape(value: Any) -> list[int]:
    """That of a node's first tensor."""
    tensors = tensors_of(value) if isinstance(value, Node) else []
    return [_hint(size) for tensor in tensors[:1] for size in tensor.shape]


def elements(node: Node) -> int:
    return math.prod(_shape(node))


def flops(node: Node) -> int:
    """Nonzero for matrix products, convolutions and attention, which the compiler never fuses."""
    name = str(getattr(node.target, "overloadpacket", "")).removeprefix("aten.")
    if not (name in _PRODUCTS or name.startswith(("convolution", "_scaled_dot_product_"))):
        return 0
    shapes = [_shape(argument) for argument in node.args]
    if name in _PRODUCTS:
        left, right = shapes[_PRODUCTS[name] :][:2]
        return 2 * math.prod(left) * right[-1]
    # Backward takes the result's gradient first.
    is_backward = "backward" in name
    if name.startswith("convolution"):
        result, weight = (shapes[0], shapes[2]) if is_backward else (_shape(node), shapes[1])
        return (4 if is_backward else 2) * math.prod(result) * math.prod(weight[1:])
    query, key = shapes[is_backward:][:2]
    operator: Any = node.target
    given = dict(zip((a.name for a in operator._schema.arguments), node.args, strict=False))
    halves = 1 if (given | node.kwargs).get("is_causal") else 2
    return halves * (5 if is_backward else 2) * math.prod(query) * key[-2]


def reduces_rows(node: Node) -> bool:
    """Whether it is a statistic such as a layer norm's, which its user's kernel gets for free."""
    if node.target not in (torch.ops.aten.var_mean.correction, torch.ops.aten.mean.dim):
        return False
    dimensions = node.args[1] if len(node.args) > 1 else None
    return dimensions in ([-1], [len(_shape(node.args[0])) - 1])


def materialized(graph: Graph) -> dict[StorageWeakRef, int]:
    """The operands and results of what is not fused, other than the graph's inputs."""
    unfused = [node for node in graph.nodes if flops(node)]
    sizes = storages([*unfused, *(input for node in unfused for input in node.all_input_nodes)])
    inputs = storages(graph.find_nodes(op="placeholder"))
    return {storage: size for storage, size in sizes.items() if storage not in inputs}


def seconds(graph: Graph, rates: Rates) -> float:
    """The device's time. Each materialized tensor is also written or read by a fused kernel."""
    total = 1.5 * sum(materialized(graph).values()) / rates.memory
    for node in graph.nodes:
        if count := flops(node):
            is_half = tensors_of(node)[0].element_size() <= 2
            total += count / (rates.half_flops if is_half else rates.float_flops)
    return total
