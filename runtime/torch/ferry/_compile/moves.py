"""Makes a graph hand each saved tensor to Ferry after its last use, and take it back in time.

Otherwise all of them would be on the device when forward ends, and again when backward begins. See
Note [Receipts].
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Container
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._inductor import config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch._prims_common import make_channels_last_strides_for
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, has_free_unbacked_symbols

from ferry._compile import costs, lifetimes
from ferry._compile.cuts import Cut

_aten: Any = torch.ops.aten
_ferry: Any = torch.ops.ferry
_fallback: Any = lowering.fallback_handler
_SAVE, _RESTORE, _PROTECT = _ferry.save.default, _ferry.restore.default, _ferry.protect.default
# Smaller tensors are not worth two more calls.
LEAST_BYTES = 256 << 10


def _receipt(tensor: torch.Tensor, strides: list[int], working: int) -> torch.Tensor:
    shape = [0, *tensor.shape, *strides]
    return tensor.new_empty_strided(shape, [0] * len(shape))


def _restored(receipt: torch.Tensor, after: torch.Tensor | None) -> torch.Tensor:
    rank = receipt.dim() // 2
    return receipt.new_empty_strided(receipt.shape[1 : 1 + rank], receipt.shape[1 + rank :])


def forbid_reuse() -> None:
    """Until this compilation ends. Inductor would overwrite tensors that Ferry still holds."""
    if not (config.allow_buffer_reuse or config.inplace_buffers):
        return
    patch = contextlib.ExitStack()
    settings: Any = config
    patch.enter_context(settings.patch(allow_buffer_reuse=False, inplace_buffers=False))

    def undo(_: object) -> None:
        callback_handler.end_callbacks = [
            f for f in callback_handler.end_callbacks if f is not undo
        ]
        patch.close()

    callback_handler.register_end_callback(undo)


def _lower_save(tensor: Any, strides: list[Any], working: int) -> Any:
    forbid_reuse()
    tensor = ir.ExternKernel.require_exact_strides(tensor, strides)
    return _fallback(_SAVE, add_to_fallback_set=False)(tensor, strides, working)


def _lower_restore(receipt: Any, after: Any) -> Any:
    forbid_reuse()
    return _fallback(_RESTORE, add_to_fallback_set=False)(receipt, after)


torch.library.register_fake(_SAVE, _receipt)
torch.library.register_fake(_RESTORE, _restored)
torch.library.register_fake(_PROTECT, lambda tensor: None)
torch.fx.node.has_side_effect(_PROTECT)
lowering.add_needs_realized_inputs(_SAVE)
lowering.register_lowering(_SAVE, type_promotion_kind=None)(_lower_save)
lowering.register_lowering(_RESTORE, type_promotion_kind=None)(_lower_restore)
# It has done its work once the passes over the graph are over.
lowering.register_lowering(_PROTECT, type_promotion_kind=None)(lambda tensor: None)


def _movable(cut: Cut) -> list[Node]:
    """The large saved tensors that only the graph sees. Autograd saves the others as usual."""
    graph = cut.forward.graph
    seen = cut.returned
    for node in graph.nodes:
        if node.op != "call_function" and node.op != "output":
            seen.append(node)
        elif node.target in (_aten.copy_.default, _aten.set_.source_Tensor):
            seen += node.all_input_nodes
    shared = costs.storages(seen)
    return [
        node
        for node in dict.fromkeys(cut.saved)
        if torch.is_tensor(node.meta["val"]) and not has_free_unbacked_symbols(node.meta["val"])
        for storage, size in costs.storages([node]).items()
        if size >= LEAST_BYTES and storage not in shared
    ]


def call(graph: Graph, value: Any, target: Any, *arguments: Any) -> Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = value
    return node


def _save(graph: Graph, node: Node, prefers_channels_last: bool, working: int) -> Node:
    """Returns the receipt."""
    tensor = node.meta["val"]
    strides = list(tensor.stride())
    is_image = prefers_channels_last and tensor.dim() == 4 and not has_free_symbols(tensor)
    if is_image and _aten.is_non_overlapping_and_dense(tensor):
        strides = list(make_channels_last_strides_for(tensor.shape))
    arguments = [
        stride if isinstance(stride, int) else call(graph, stride, _aten.sym_stride.int, node, dim)
        for dim, stride in enumerate(strides)
    ]
    with tensor.fake_mode:
        value = _receipt(tensor, strides, working)
    receipt = graph.create_node(
        "call_function", _SAVE, (node, arguments, working), name=f"{node.name}_saved"
    )
    receipt.meta["val"] = value
    if "saved_tensor_with_no_vc_check" in node.meta:
        receipt.meta["saved_tensor_with_no_vc_check"] = node.meta["saved_tensor_with_no_vc_check"]
    return receipt


def _restore(graph: Graph, receipts: dict[str, Node]) -> None:
    """Replaces backward's inputs of these names."""
    # A gradient that is in memory anyway, so that depending on it changes no kernel.
    after = None
    gradients = {n for n in graph.find_nodes(op="placeholder") if n.name.startswith("tangents")}
    restored = []
    for node in list(graph.nodes):
        for saved in node.all_input_nodes:
            if saved.op != "placeholder" or saved.name not in receipts:
                continue
            with graph.inserting_before(saved):
                receipt = graph.placeholder(receipts[saved.name].name)
            receipt.meta = dict(receipts[saved.name].meta)
            with graph.inserting_before(node), saved.meta["val"].fake_mode:
                value = _restored(receipt.meta["val"], None)
                restored.append(call(graph, value, _RESTORE, receipt, after))
            saved.replace_all_uses_with(restored[-1])
            graph.erase_node(saved)
        operands = [operand for operand in node.all_input_nodes if operand in gradients]
        if operands:
            gradients.add(node)
            after = operands[0] if costs.flops(node) else after
    for node in restored:
        with graph.inserting_before(graph.output_node()):
            call(graph, None, _PROTECT, node)


def _channels_last(forward: torch.fx.GraphModule) -> Container[Node]:
    """Inductor saves these in that layout. Another would change the order of backward's sums."""
    if not GraphLowering.decide_layout_opt(forward, is_inference=False):
        return ()
    stand_in: Any = types.SimpleNamespace(module=forward)
    return GraphLowering.find_nodes_prefer_channels_last(stand_in)


def insert(cut: Cut, working: int) -> None:
    """The graph will report `working` as the bytes of its backward's working tensors."""
    forward, channels_last = cut.forward.graph, _channels_last(cut.forward)
    nodes, lives, receipts = list(forward.nodes), lifetimes.lives(forward), {}
    needed = {node.name for node in cut.backward.graph.find_nodes(op="placeholder") if node.users}
    for node in _movable(cut):
        if node.name not in needed:
            continue
        with forward.inserting_before(nodes[lives[costs.storage_of(node.meta["val"])][-1]].next):
            receipts[node.name] = _save(forward, node, node in channels_last, working)
        forward.output_node().replace_input_with(node, receipts[node.name])
    _restore(cut.backward.graph, receipts)
    for module in (cut.forward, cut.backward):
        module.graph.lint()  # type: ignore[no-untyped-call]
        module.recompile()
