"""Streams the weights of a list of blocks through a budget of device memory."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ferry import _C, _residency, _tree, _weights
from ferry._streamed_weight import StreamedWeight, set_away
from ferry.errors import Error, InvalidArgumentError

# Note [Following backward]
# Autograd numbers its nodes as forward makes them, and runs a device's nodes from the highest
# number down. So a block's nodes run together, starting with one that made an output of the block.
# A hook on those nodes takes the block's weights, and lets go of the block that went before.

# Buffers up to this size stay on the device.
_SMALL_BUFFER_BYTES = 1 << 20


class _Hook(functools.partial[None]):
    """Marks a block as streamed."""


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_among(node: Any, numbers: range) -> bool:
    return node is not None and node._sequence_nr() in numbers


def _small_buffers(blocks: list[torch.nn.Module]) -> list[torch.Tensor]:
    """Forward often updates these without raising a version. Views of parameters are left out."""
    params = [param for block in blocks for param in block.parameters()]
    streamed = {param.untyped_storage()._cdata for param in params if _weights.is_dense(param)}
    return [
        buffer
        for block in blocks
        for buffer in block.buffers()
        if _weights.is_dense(buffer)
        and buffer.untyped_storage().nbytes() <= _SMALL_BUFFER_BYTES
        and buffer.untyped_storage()._cdata not in streamed
    ]


def _count_step(
    streamer: weakref.ref[WeightStreamer], optimizer: torch.optim.Optimizer, *arguments: Any
) -> None:
    """Raises the versions of the streamed weights that were stepped, as fused kernels do not."""
    if (alive := streamer()) is None:
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) in alive._weight_ids and param.grad is not None:
                torch.autograd.graph.increment_version(param)


def _kept(
    blocks: list[torch.nn.Module], model: torch.nn.Module | None, keep: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    """The tensors that stay on the device."""
    kept = [*keep, *_small_buffers(blocks)]
    inside = {module for block in blocks for module in block.modules()}
    for module in inside:
        # Their kernels update these without raising a version.
        if getattr(module, "track_running_stats", False):
            kept += module.buffers(recurse=False)
    for module in model.modules() if model is not None else ():
        if module not in inside:
            kept += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return _weights.unique(kept)


def _check_blocks(blocks: list[torch.nn.Module]) -> None:
    listed = set(blocks)
    for index, block in enumerate(blocks):
        if isinstance(block, torch.nn.ModuleList | torch.nn.ModuleDict):
            raise InvalidArgumentError(
                f"block {index} is a {type(block).__name__}, which is never called; "
                "list the modules in it"
            )
        hooks = [hook for inner in block.modules() for hook in inner._forward_hooks.values()]
        if any(isinstance(hook, _Hook) for hook in hooks):
            raise InvalidArgumentError(f"block {index} is streamed already; close its streamer")
        if any(inner in listed for inner in block.modules() if inner is not block):
            raise InvalidArgumentError(
                f"block {index} contains another of the blocks; list only one of the two"
            )


class WeightStreamer:
    """What `Runtime.stream_weights` returns. For one thread, and autograd's on its behalf.

    A block's weights are on the device while it runs, forward or backward. At other times they are
    pinned CPU tensors with the current values. As a context manager it closes on exit.

    Attributes:
        num_slots: How many blocks fit the budget. With two or more, fetching overlaps compute.
        device_bytes: What the slots, and the weights that blocks share, take.
    """

    def __init__(
        self,
        runtime: _C.Runtime,
        device: torch.device,
        blocks: Iterable[torch.nn.Module],
        device_budget: int | str | None,
        model: torch.nn.Module | None,
        keep: Iterable[torch.Tensor],
    ) -> None:
        self._blocks = list(dict.fromkeys(blocks))
        _check_blocks(self._blocks)
        kept = _kept(self._blocks, model, keep)
        leaves = self._collect({id(tensor) for tensor in kept})
        groups = [[i for weight in group for i in weight.indices] for group in self._groups]
        budget = "" if device_budget is None else str(device_budget)
        with _weights.untracked():
            for weight in self._weights:
                _weights.give_version_counter(weight.tensor)
            native = _C.Streamer(_C.Weights(runtime, leaves, True), groups, budget)
            for weight in self._weights:
                weight.locate(native)
            _residency.move(runtime, device, kept, "device", non_blocking=False)
            _weights.assign([(weight.tensor, weight.host, None) for weight in self._weights])
        for weight in self._weights:
            weight.start()
        set_away(self._weights, True)
        self._native: _C.Streamer | None = native
        self.num_slots, self.device_bytes = native.sizes()
        self._slot_addresses = {view.untyped_storage().data_ptr() for view in self._slot_views()}
        self._kept = kept

        self._held: int | None = None
        # The running calls of blocks and `resident` scopes, each with its first node's number.
        self._entered: list[tuple[int, int]] = []
        # The block that backward is in, and the numbers of its nodes.
        self._backward: tuple[int, range] | None = None
        before, after = map(torch.compiler.disable, (self._before, self._after))
        self._weight_ids = {id(weight.tensor) for weight in self._weights}
        count_step = functools.partial(torch.compiler.disable(_count_step), weakref.ref(self))  # type: ignore[no-untyped-call]
        self._hooks = [register_optimizer_step_post_hook(count_step)]
        for index, block in enumerate(self._blocks):
            self._hooks += [
                block.register_forward_pre_hook(_Hook(before, index), prepend=True),
                block.register_forward_hook(_Hook(after, index), always_call=True),
            ]

    def _collect(self, kept: set[int]) -> list[torch.Tensor]:
        """Finds each block's weights, and returns their leaves."""
        leaves: list[torch.Tensor] = []
        found: dict[int, StreamedWeight] = {}
        self._groups: list[list[StreamedWeight]] = []
        for index, block in enumerate(self._blocks):
            group = []
            for slot in _weights.slots(block):
                if id(slot.tensor) in kept:
                    continue
                if id(slot.tensor) not in found:
                    name = f"{index}.{slot.name}"
                    parts = _weights.leaves(slot.tensor)
                    if not all(map(_weights.is_dense, parts)):
                        raise InvalidArgumentError(
                            f'"{name}", a {type(slot.tensor).__name__} on {slot.tensor.device}, is '
                            "neither dense nor has __tensor_flatten__; load it, or put it in `keep`"
                        )
                    if _weights.grad_of(slot.tensor) is not None:
                        raise InvalidArgumentError(
                            f'"{name}" has a gradient; call zero_grad() before streaming it'
                        )
                    indices = range(len(leaves), len(leaves) + len(parts))
                    found[id(slot.tensor)] = StreamedWeight(name, slot.tensor, indices)
                    leaves += parts
                found[id(slot.tensor)].slots.append(slot)
                group.append(found[id(slot.tensor)])
            self._groups.append(list(dict.fromkeys(group)))
        self._weights = list(found.values())
        return leaves

    def __enter__(self) -> WeightStreamer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> _C.Streamer:
        if self._native is None:
            raise Error("the weight streamer is closed; run backward before closing it")
        return self._native

    def _hold(self, index: int | None, backward: bool = False) -> None:
        """Makes `index` the one block that is held."""
        if index == self._held:
            return
        native = self._open()
        if self._held is not None:
            self._release(native, self._held)
        if index is None:
            return
        group = self._groups[index]
        for weight in group:
            weight.check()
        if any(weight.changed_on_host() for weight in group):
            native.evict()
            for weight in self._weights:
                weight.note_host()
        native.acquire(index, backward)
        self._held = index
        set_away(group, False)
        for weight in group:
            weight.show_device()

    def _release(self, native: _C.Streamer, index: int) -> None:
        group = self._groups[index]
        changed = [weight for weight in group if weight.changed_on_device()]
        self._mark(changed)
        native.release(index)
        self._held = None
        for weight in group:
            weight.show_host()
        set_away(group, True)
        native.flush()  # Anybody may read the CPU tensors from now on.

    def _mark(self, weights: Iterable[StreamedWeight]) -> None:
        for weight in weights:
            for index in weight.indices:
                self._open().mark_changed(index)

    def _enter(self, index: int) -> None:
        self._entered.append((index, torch._C._autograd._get_sequence_nr()))
        self._hold(index, _in_backward())

    def _leave(self) -> None:
        index, _ = self._entered.pop()
        if self._entered:
            self._hold(self._entered[-1][0], _in_backward())
        elif not _in_backward():
            self._hold(None)
        else:
            # A checkpoint is recomputing the block. Either a node of the block that backward is in
            # has asked for that and goes on, or this block's own backward comes next.
            running = self._running_block()
            self._hold_in_backward(index if running is None else running)

    def _running_block(self) -> int | None:
        """The block that backward is in, if one of its nodes is running on this thread."""
        if self._backward is None:
            return None
        index, nodes = self._backward
        return index if _is_among(torch._C._current_autograd_node(), nodes) else None

    def _hold_in_backward(self, index: int) -> None:
        self._hold(index, backward=True)
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self._backward = None
        # A block may run a backward pass inside its forward.
        self._hold(self._entered[-1][0] if self._entered else None)

    def _before(self, index: int, block: torch.nn.Module, args: Any) -> None:
        self._enter(index)
        self._use_aliases(index, True)

    def _use_aliases(self, index: int, wanted: bool) -> None:
        if _in_backward():
            for weight in self._groups[index]:
                weight.use_alias(wanted)

    def _after(self, index: int, block: torch.nn.Module, args: Any, output: Any) -> Any:
        if not self._entered or self._entered[-1][0] != index:
            return output  # An earlier hook has raised.
        self._use_aliases(index, False)
        output = _tree.map_leaves(self._out_of_slots, output)
        nodes = range(self._entered[-1][1], torch._C._autograd._get_sequence_nr())
        self._leave()
        hook = functools.partial(self._before_backward, index, nodes)
        for tensor in _tree.tensors(output):
            # Changing a view in place takes its node out of the graph, and leaves its base's.
            for source in (tensor, tensor._base):
                node = None if source is None else source.grad_fn
                if node is not None and _is_among(node, nodes):
                    node.register_prehook(hook)
        return output

    def _out_of_slots(self, value: Any) -> Any:
        """Copies a weight, or a view of one, that a block returns, before its slot is reused."""
        plain = isinstance(value, torch.Tensor) and _C.is_plain(value)
        if plain and value.untyped_storage().data_ptr() in self._slot_addresses:
            return value.clone()
        return value

    def _before_backward(self, index: int, nodes: range, grads: Any) -> None:
        """See Note [Following backward]."""
        self._backward = index, nodes
        self._hold_in_backward(index)

    @contextlib.contextmanager
    def resident(self, block: torch.nn.Module, changed: bool = True) -> Iterator[None]:
        """Keeps a block's weights on the device, outside its forward and backward.

        Args:
            block: One of the streamed blocks.
            changed: Whether to write all its weights back. If not, only in-place changes that
                PyTorch counts are, and those made through `.data` are lost.
        """
        if block not in self._blocks:
            raise InvalidArgumentError(f"this {type(block).__name__} is not a streamed block")
        index = self._blocks.index(block)
        try:
            self._enter(index)
            yield
        finally:
            if changed and self._held == index:
                self._mark(self._groups[index])
            self._leave()

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Calls `optimizer.step()` for one block after another, and then for the other parameters.

        Gradients and the optimizer's state stay on the device. The optimizer must treat each
        parameter by itself, as SGD and Adam do.
        """
        everything = [group["params"] for group in optimizer.param_groups]
        pending = {id(p) for params in everything for p in params if p.grad is not None}

        def step_only(chosen: set[int]) -> None:
            for group, params in zip(optimizer.param_groups, everything, strict=True):
                group["params"] = [p for p in params if id(p) in chosen]
            optimizer.step()
            pending.difference_update(chosen)

        try:
            for block, weights in zip(self._blocks, self._groups, strict=True):
                if due := [weight for weight in weights if id(weight.tensor) in pending]:
                    with self.resident(block, changed=False):
                        self._mark(due)
                        step_only({id(weight.tensor) for weight in due})
            step_only(set(pending))
        finally:
            for group, params in zip(optimizer.param_groups, everything, strict=True):
                group["params"] = params

    def reload(self) -> None:
        """Forgets the device's copies. Call it after changing weights through `.data` or NumPy."""
        if self._entered:
            raise Error("a block is resident; reload after its call or scope has ended")
        self._hold(None)
        self._open().evict()

    def _device_homes(self) -> list[torch.Tensor]:
        """Views of the slots, and the kept tensors. `Runtime.saved_tensors` leaves them alone."""
        kept = [leaf for tensor in self._kept for leaf in _weights.leaves(tensor)]
        return [*self._slot_views(), *filter(_weights.is_dense, kept)]

    def _slot_views(self) -> list[torch.Tensor]:
        return [leaf for weight in self._weights for leaf in _weights.leaves(weight.device)]

    def close(self) -> None:
        """Removes the hooks and frees the slots. The weights, and gradients, stay on the CPU."""
        if self._native is None:
            return
        self._hold(None)
        self._native.close()
        self._native = None
        for hook in self._hooks:
            hook.remove()
        for weight in self._weights:
            if (grad := _weights.grad_of(weight.tensor)) is not None:
                weight.tensor.grad = grad.cpu()
        self._weights, self._groups, self._kept = [], [], []
