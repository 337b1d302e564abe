"""Decides which of a model's weights, gradients and optimizer state stay on the GPU."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ferry import _C
from ferry._attach import structure
from ferry._optimizer import gradients, kinds
from ferry._optimizer.guarded_state import GuardedState
from ferry._optimizer.offloaded import OffloadedOptimizer, check_optimizer
from ferry._residency import moves
from ferry._residency.streamed_steps import move_state
from ferry._residency.streaming import WeightStreamer
from ferry._runtime import Runtime
from ferry.errors import InvalidArgumentError

# No step has been measured yet, so these are shares of the limit. Nothing leaves the GPU while the
# lasting tensors take no more than the first, and no weight while they and their gradients take no
# more than the second. Once some leave, the rest are held to the third.
_MOST, _MOST_WITHOUT_STATE, _AIM = 0.75, 0.65, 0.5
# A block's trained tensors stay on the GPU if they are no more than this share of it, as adapters.
_ADAPTER_SHARE = 0.1
# Frozen weights are compressed once the GPU has waited for this share of the uploads' time.
_STALLED_SHARE = 0.2


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return structure.size_of(set(tensors))


def _trained(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def _is_splittable(optimizer: torch.optim.Optimizer) -> bool:
    try:
        check_optimizer(optimizer)
    except InvalidArgumentError:
        return False
    return True


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """An unknown optimizer is taken for Adam."""
    copies = kinds.COPIES[kind] if (kind := kinds.known_kind(optimizer)) else None
    return sum(
        (copies(g) if copies else 2) * _bytes(_trained(g["params"])) for g in optimizer.param_groups
    )


def _spread(count: int, chosen: int) -> list[int]:
    """So that a block can be fetched while its neighbours run."""
    return [i for i in range(count) if (i + 1) * chosen // count > i * chosen // count]


@dataclasses.dataclass
class _Block:
    module: nn.Module
    streamed: list[torch.Tensor]
    kept: list[torch.Tensor]


def _blocks(model: nn.Module, may_train: bool) -> list[_Block]:
    blocks = []
    for module in dict.fromkeys(module for _, module in structure.blocks(model)):
        params = list(module.parameters())
        trained = _trained(params)
        if not may_train or _bytes(trained) <= _ADAPTER_SHARE * _bytes(params):
            blocks.append(_Block(module, [p for p in params if not p.requires_grad], trained))
        else:
            blocks.append(_Block(module, [*params], []))
    return [block for block in blocks if block.streamed]


def _slot_bytes(blocks: list[_Block]) -> int:
    """Two slots overlap fetching with compute, and a third the write-back of an update."""
    sizes = [
        [-(-t.nbytes // 256) * 256 for t in (*b.streamed, *b.module.buffers())] for b in blocks
    ]
    uses = collections.Counter(tensor for block in blocks for tensor in block.streamed)
    shared = sum(tensor.nbytes + 256 for tensor, count in uses.items() if count > 1)
    return (3 if _trained(uses) else 2) * max(map(sum, sizes)) + shared


def _lasting_bytes(blocks: list[_Block]) -> int:
    """What streaming these blocks takes off the GPU. It may be negative."""
    streamed = [tensor for block in blocks for tensor in block.streamed]
    trained = _bytes(_trained(streamed))
    return _bytes(streamed) + trained - _slot_bytes(blocks) - gradients.window_for(trained)


def _choose(blocks: list[_Block], excess: float) -> list[_Block]:
    """The fewest blocks that free `excess` bytes, or else all if that frees any."""
    for count in range(1, len(blocks) + 1):
        chosen = [blocks[index] for index in _spread(len(blocks), count)]
        if _lasting_bytes(chosen) >= excess:
            return chosen
    return blocks if blocks and _lasting_bytes(blocks) > 0 else []


class Placement:
    """Puts a model on the runtime's GPU, as far as it fits."""

    def __init__(self) -> None:
        self.streamer: WeightStreamer | None = None
        self.optimizer: OffloadedOptimizer | None = None
        self._frozen_bytes = 0

    def place(self, runtime: Runtime, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = moves.tensors_of(model)
        # The program, or a library such as FSDP, has placed them.
        if isinstance(optimizer.state, GuardedState) or not all(
            _C.is_plain(tensor) and not nn.parameter.is_lazy(tensor) for tensor in tensors
        ):
            return
        runtime._policy.room()  # This settles the limit.
        limit = runtime.stats()["saved_tensors"]["memory_limit_bytes"]
        made = [v for entry in optimizer.state.values() for v in entry.values()]
        made += [param.grad for param in model.parameters()]
        here = [t for t in (*tensors, *made) if torch.is_tensor(t) and t.device == runtime.device]
        others = max(runtime._policy.in_use() - _bytes(here), 0)
        rest = others + _bytes(tensors) + _bytes(_trained(tensors))
        state = _state_bytes(optimizer)

        fits = rest + state <= _MOST * limit
        splits = not fits and _is_splittable(optimizer)
        offloads = splits and state > limit / 20
        window = min(0.4 * state, limit / 10) if offloads else state
        blocks = []
        if not fits and rest + window > _MOST_WITHOUT_STATE * limit:
            # DDP hooks the gradients, and a streamer takes no weight that has one.
            is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
            is_clean = all(param.grad is None for param in model.parameters())
            candidates = _blocks(model, may_train=splits and is_clean and not is_shared)
            blocks = _choose(candidates, rest + window - _AIM * limit)

        streamed = [tensor for block in blocks for tensor in block.streamed]
        if blocks:
            self.streamer = runtime.stream_weights(
                [block.module for block in blocks],
                _slot_bytes(blocks),
                model=model,
                keep=[tensor for block in blocks for tensor in block.kept],
            )
            self._frozen_bytes = _bytes(streamed) - _bytes(_trained(streamed))
        else:
            if all(tensor.is_cpu for tensor in tensors):
                runtime.move(model, "device")
            window = max(window, _AIM * limit - rest)
        if offloads or _trained(streamed):
            self.optimizer = runtime.offload_optimizer(optimizer, int(window))
        else:
            _move_state(optimizer, runtime.device)

    def review(self, stats: dict[str, Any]) -> None:
        """Compresses the frozen weights once that would save time, if the host has ample room."""
        if self.streamer is None or not self._frozen_bytes:
            return
        waits, pool = stats["timing"]["waits"], stats["pinned_pool"]
        stalled = sum(wait["wait_ns"] for wait in waits if wait["cause"] == "weights")
        has_room = self._frozen_bytes < (pool["limit_bytes"] - pool["reserved_bytes"]) / 2
        if has_room and stalled > _STALLED_SHARE * stats["transfer"]["upload"]["busy_ns"]:
            self._frozen_bytes = 0
            self.streamer.compress()


def _move_state(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """State that was loaded while the model was on the CPU has to follow it."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.device == device and (state := optimizer.state.get(param)):
                move_state(state, param, group, device)
