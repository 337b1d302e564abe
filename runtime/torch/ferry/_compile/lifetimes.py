"""Which of a graph's tensors exist at the same time, from its shapes alone."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ferry._compile import costs

_Sizes = dict[StorageWeakRef, int]


def lives(graph: Graph) -> dict[StorageWeakRef, range]:
    """For each storage, the positions from its first node to its last before the output."""
    spans: dict[StorageWeakRef, range] = {}
    for position, node in enumerate(graph.nodes):
        for storage in costs.storages([node, *node.all_input_nodes]) if node.op != "output" else ():
            spans[storage] = range(
                spans[storage].start if storage in spans else position, position + 1
            )
    return spans


def working_bytes(graph: Graph) -> int:
    """The most that its materialized tensors take at once, leaving out its outputs."""
    outputs = costs.storages(graph.output_node().all_input_nodes)
    sizes = {key: size for key, size in costs.materialized(graph).items() if key not in outputs}
    spans = lives(graph)
    changes = [0] * (len(graph.nodes) + 1)
    for storage, size in sizes.items():
        changes[spans[storage].start] += size
        changes[spans[storage].stop] -= size
    fused = (sum(sizes.get(key, 0) for key in kernel.storages) for kernel in _fuse(graph, sizes))
    return max(*itertools.accumulate(changes), *fused, 0)


@dataclasses.dataclass(eq=False)
class _Kernel:
    """`bit` stands for it in a set of kernels."""

    bit: int
    elements: int
    storages: set[StorageWeakRef] = dataclasses.field(default_factory=set)


def _fuse(graph: Graph, materialized: _Sizes) -> list[_Kernel]:
    """Inductor makes tensors of one size from the same data in one kernel, and so all at once.

    That is unless one of them needs an unfused operation on another.
    """
    kernels: list[_Kernel] = []
    users: dict[StorageWeakRef, list[_Kernel]] = collections.defaultdict(list)
    # For each node: what it is computed from, the kernels that it needs, and those of them that an
    # unfused operation separates from it.
    sources: dict[Node, _Sizes] = {}
    needs: dict[Node, int] = {}
    awaits: dict[Node, int] = {}
    for node in graph.nodes:
        inputs, own = node.all_input_nodes, costs.storages([node])
        needs[node] = functools.reduce(operator.or_, (needs[i] for i in inputs), 0)
        awaits[node] = functools.reduce(operator.or_, (awaits[i] for i in inputs), 0)
        read = {key: size for i in inputs for key, size in sources[i].items()}
        if costs.flops(node):
            awaits[node] = needs[node]
        if not inputs or costs.flops(node):
            sources[node] = own
        elif own.keys() <= read.keys():
            sources[node] = own  # A view.
        elif not own.keys() & materialized.keys():
            sources[node] = read
        else:
            elements = costs.elements(node)
            large = [key for key, size in read.items() if size >= elements]
            near = (kernel for key in large for kernel in users[key])
            kernel = next(
                (k for k in near if k.elements == elements and not k.bit & awaits[node]), None
            )
            if kernel is None:
                kernels.append(kernel := _Kernel(1 << len(kernels), elements))
            for key in [*large, *own]:
                users[key].append(kernel)
                kernel.storages.add(key)
            sources[node] = own
            needs[node] |= kernel.bit
    return kernels
