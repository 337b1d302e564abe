"""Streams the weights of a list of blocks through a budget of device memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch

from ferry import _C
from ferry._residency import aliases, moves, streamed_block, weights
from ferry._residency.streamed_block import StreamedBlock
from ferry._residency.streamed_steps import StreamedSteps
from ferry.errors import InvalidArgumentError

# Buffers up to this size stay on the device.
_SMALL_BUFFER_BYTES = 1 << 20


def _small_buffers(blocks: list[torch.nn.Module]) -> list[torch.Tensor]:
    """Forward often updates these, and a write-back would stall it. Views of parameters stream."""
    params = [param for block in blocks for param in block.parameters()]
    streamed = {param.untyped_storage()._cdata for param in params if weights.is_dense(param)}
    return [
        buffer
        for block in blocks
        for buffer in block.buffers()
        if weights.is_dense(buffer)
        and buffer.untyped_storage().nbytes() <= _SMALL_BUFFER_BYTES
        and buffer.untyped_storage()._cdata not in streamed
    ]


def _kept(
    blocks: list[torch.nn.Module], model: torch.nn.Module | None, keep: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    """The tensors that stay on the device."""
    kept = [*keep, *_small_buffers(blocks)]
    inside = {module for block in blocks for module in block.modules()}
    for module in inside:
        if getattr(module, "track_running_stats", False):
            kept += module.buffers(recurse=False)
    for module in model.modules() if model is not None else ():
        if module not in inside:
            kept += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return weights.unique(kept)


def _check_blocks(blocks: list[torch.nn.Module]) -> None:
    listed = set(blocks)
    for index, block in enumerate(blocks):
        if isinstance(block, torch.nn.ModuleList | torch.nn.ModuleDict):
            raise InvalidArgumentError(
                f"block {index} is a {type(block).__name__}, which is never called; "
                "list the modules in it"
            )
        tensors = moves.tensors_of(block)
        if any(map(streamed_block.is_attached, block.modules())) or any(
            map(weights.is_streamed, tensors)
        ):
            raise InvalidArgumentError(f"block {index} is streamed already; close its streamer")
        if any(inner in listed for inner in block.modules() if inner is not block):
            raise InvalidArgumentError(
                f"block {index} contains another of the blocks; list only one of the two"
            )


def _collect(
    blocks: list[torch.nn.Module], kept: set[int]
) -> tuple[list[_C._WeightSpec], list[list[int]]]:
    """The dense tensors to stream, and for each block the positions of its own."""
    specs: list[_C._WeightSpec] = []
    positions: dict[int, int] = {}
    members = []
    for index, block in enumerate(blocks):
        own = []
        for slot_name, _, _, tensor in weights.slots(block):
            if id(tensor) in kept:
                continue
            name, leaves = f"{index}.{slot_name}", weights.leaves(tensor)
            if not all(map(weights.is_dense, leaves)):
                raise InvalidArgumentError(
                    f'"{name}", a {type(tensor).__name__} on {tensor.device}, is '
                    "neither dense nor has __tensor_flatten__; load it, or put it in `keep`"
                )
            if weights.grad_of(tensor) is not None:
                raise InvalidArgumentError(
                    f'"{name}" has a gradient; call zero_grad() before streaming it'
                )
            weights.check_not_flat(tensor)
            for leaf in leaves:
                if positions.setdefault(id(leaf), len(specs)) == len(specs):
                    specs.append((name, leaf, []))
                own.append(positions[id(leaf)])
            if leaves:
                specs[positions[id(leaves[0])]][2].extend(weights.wrappers(tensor))
        members.append(list(dict.fromkeys(own)))
    return specs, members


class _Resident(_C.Resident, contextlib.ContextDecorator):
    """Its `__enter__` and `__exit__` are native, so Ctrl-C cannot come between them."""


class WeightStreamer:
    """What `Runtime.stream_weights` returns. For one thread, and autograd's on its behalf.

    A block's weights are on the device while it runs, forward or backward. Between passes they are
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
        modules = list(dict.fromkeys(blocks))
        _check_blocks(modules)
        self._kept = _kept(modules, model, keep)
        specs, members = _collect(modules, set(map(id, self._kept)))
        self._weights = [tensor for _, tensor, _ in specs]
        self._indices = {module: index for index, module in enumerate(modules)}
        budget = "" if device_budget is None else str(device_budget)
        with weights.untracked():
            aliases.warn_of_aliases(device, specs, self._kept)
            for module in modules:
                for tensor in moves.tensors_of(module):
                    weights.give_version_counter(tensor)
            homes = _C.Weights(runtime, self._weights, True)
            self._native = _C.Streamer(homes, specs, members, budget)
            moves.move(runtime, device, self._kept, "device", non_blocking=False)
        self.num_slots, self.device_bytes = self._native.sizes()
        self._steps = StreamedSteps(self._native, device, self._weights, members)
        self._blocks: list[StreamedBlock] = []
        try:
            self._native.start()
            self._blocks = [
                StreamedBlock(self._native, device, i, module, self)
                for i, module in enumerate(modules)
            ]
            self._steps.attach()
            for block in self._blocks:
                block.attach()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> WeightStreamer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def resident(
        self, block: torch.nn.Module, changed: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """A context that keeps a block's weights on the device, outside its forward and backward.

        Args:
            block: One of the streamed blocks.
            changed: Whether a kernel that PyTorch cannot see may write the weights, so that all
                of them must be written back. What PyTorch's operators write is written back anyway.
        """
        if block not in self._indices:
            raise InvalidArgumentError(f"this {type(block).__name__} is not a streamed block")
        return _Resident(self._native, self._indices[block], changed)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Calls `optimizer.step()` for one block after another, and then for the other parameters.

        Unlike a plain `optimizer.step()`, which updates the weights across PCIe, it updates them in
        their slots. An optimizer that is not PyTorch's own, or that has step hooks, may need all of
        its parameters at once, so it takes one plain step.
        """
        if self._native.closed() or not self._steps.can_split(optimizer):
            optimizer.step()
        else:
            self._steps.by_block(optimizer)

    def compress(self) -> None:
        """Sends the frozen weights losslessly compressed from now on, until they are changed.

        That is faster where PCIe is the bottleneck. It blocks, pins about 0.7 times their size
        again, and adds up to 56 MiB to `device_bytes`.
        """
        try:
            for position, weight in enumerate(self._weights):
                if not weight.requires_grad:
                    self._native.compress(position)
        finally:
            self.device_bytes = self._native.sizes()[1]

    def _places(self) -> dict[torch.Tensor, tuple[_C.Streamer, int]]:
        return {weight: (self._native, self._steps.block_of(weight)) for weight in self._weights}

    def reload(self) -> None:
        """Forgets the device's copies. Call it around a write to a weight's raw address."""
        self._native.reload()

    def _kept_leaves(self) -> list[torch.Tensor]:
        """What `Runtime.saved_tensors` should leave alone, beside the streamed weights."""
        leaves = [leaf for tensor in self._kept for leaf in weights.leaves(tensor)]
        return list(filter(weights.is_dense, leaves))

    def close(self) -> None:
        """Removes the hooks and frees the slots. The weights, and gradients, stay on the CPU."""
        self._native.close()
        self._steps.detach()
        for block in self._blocks:
            block.detach()
        with weights.untracked():
            weights.assign(
                (
                    tensor,
                    tensor.cpu(),
                    None if (grad := weights.grad_of(tensor)) is None else grad.cpu(),
                )
                for tensor in self._weights
            )
        self._weights.clear()
        self._blocks, self._kept = [], []
