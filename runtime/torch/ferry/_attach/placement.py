"""Decides which of a model's weights, gradients and optimizer state stay on the GPU."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ferry import _C
from ferry._attach import structure
from ferry._optimizer import checks, gradients, kinds
from ferry._optimizer.guarded_state import GuardedState
from ferry._optimizer.offloaded import OffloadedOptimizer
from ferry._residency import moves, weights
from ferry._residency.streamed_steps import move_state
from ferry._residency.streaming import WeightStreamer
from ferry._runtime import Runtime
from ferry.errors import Error, InvalidArgumentError

# No step has been measured yet, so these are shares of the room. Nothing leaves the GPU while the
# lasting tensors take no more than the first, and no weight while they and their gradients take no
# more than the second. Once some leave, the rest are held to the third.
_MOST, _MOST_WITHOUT_STATE, _AIM = 0.75, 0.65, 0.5
# A block's trained tensors stay on the GPU if they are no more than this share of it, as adapters.
_ADAPTER_SHARE = 0.1
# Frozen weights are compressed once the GPU has waited for this share of the uploads' time.
_STALLED_SHARE = 0.2

# What has been set up for each model, for its later attachments. Its blocks keep a streamer alive.
_streamers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[WeightStreamer]]
_streamers = weakref.WeakKeyDictionary()


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return structure.size_of(set(tensors))


def _trained(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def _is_splittable(
    optimizer: torch.optim.Optimizer, model: nn.Module, device: torch.device
) -> bool:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    try:
        checks.check_optimizer(optimizer)
        checks.check_params([*set(params) - set(model.parameters())], device, may_stream=True)
        checks.check_apart(params)
    except InvalidArgumentError:
        return False
    return True


def _refuse_inside_a_step(optimizer: torch.optim.Optimizer) -> None:
    """That step is the ordinary one, and could not finish."""
    step = inspect.unwrap(type(optimizer).step).__code__
    if any(frame.f_code is step for frame, _ in traceback.walk_stack(None)):
        raise Error(
            "Ferry cannot take the model or the optimizer's state off the GPU inside "
            "optimizer.step(closure); call the model once before the first step"
        )


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """An unknown optimizer is taken for Adam."""
    copies = kinds.COPIES[kind] if (kind := kinds.known_kind(optimizer)) else None
    return sum(
        (copies(g) if copies else 2) * _bytes(_trained(g["params"])) for g in optimizer.param_groups
    )


def _room(runtime: Runtime, tensors: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> int:
    """The limit, less what the GPU holds beside these tensors, their gradients and the state."""
    runtime._policy.room()  # This settles the limit.
    limit: int = runtime.stats()["saved_tensors"]["memory_limit_bytes"]
    own = [*tensors, *map(weights.grad_of, tensors)]
    own += [value for entry in optimizer.state.values() for value in entry.values()]
    here = _bytes(t for t in own if isinstance(t, torch.Tensor) and t.device == runtime.device)
    return limit - max(runtime._policy.in_use() - here, 0)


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
    """Puts one model on a GPU, as far as it fits."""

    def __init__(self) -> None:
        self.streamer: WeightStreamer | None = None
        self.optimizer: OffloadedOptimizer | None = None
        self._has_compressed = self._is_leaving_cpu = False

    def place(self, runtime: Runtime, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """If it fails or is interrupted, the next call goes on from there."""
        earlier = _streamers[model]() if model in _streamers else None
        if earlier is not None and not earlier._native.closed():
            self.streamer = earlier
            runtime._streamers.add(earlier)
        ours = set(self.streamer._weights if self.streamer else ())
        tensors = [tensor for tensor in moves.tensors_of(model) if tensor not in ours]
        # The program, or a library such as FSDP, has placed them.
        if isinstance(optimizer.state, GuardedState) or not all(
            _C.is_plain(tensor) and not nn.parameter.is_lazy(tensor) for tensor in tensors
        ):
            return
        self._is_leaving_cpu |= all(tensor.is_cpu for tensor in tensors)
        room = _room(runtime, tensors, optimizer)
        rest = _bytes(tensors) + _bytes(_trained(tensors))
        state = _state_bytes(optimizer)

        fits = not _trained(ours) and rest + state <= _MOST * room
        splits = not fits and _is_splittable(optimizer, model, runtime.device)
        offloads = splits and (state > room / 20 or bool(_trained(ours)))
        window = min(0.4 * state, room / 10) if offloads else state
        blocks = []
        if not (fits or ours) and rest + window > _MOST_WITHOUT_STATE * room:
            # DDP hooks the gradients, and a streamer takes no weight that has one.
            is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
            is_clean = all(param.grad is None for param in model.parameters())
            candidates = _blocks(model, may_train=splits and is_clean and not is_shared)
            blocks = _choose(candidates, rest + window - _AIM * room)
        if blocks or offloads:
            _refuse_inside_a_step(optimizer)

        if blocks:
            self._stream(runtime, model, blocks)
            offloads |= any(_trained(block.streamed) for block in blocks)
        elif not ours:
            if self._is_leaving_cpu:
                runtime.move(model, "device")
            window = max(window, _AIM * room - rest)
        self._is_leaving_cpu = False
        if offloads:
            self.optimizer = runtime.offload_optimizer(optimizer, max(int(window), 0))
        else:
            _move_state(optimizer, runtime.device)

    def _stream(self, runtime: Runtime, model: nn.Module, blocks: list[_Block]) -> None:
        self.streamer = runtime.stream_weights(
            [block.module for block in blocks],
            _slot_bytes(blocks),
            model=model,
            keep=[tensor for block in blocks for tensor in block.kept],
        )
        _streamers[model] = weakref.ref(self.streamer)

    def review(self, stats: dict[str, Any]) -> None:
        """Compresses the frozen weights once that would save time, if the host has ample room."""
        if self.streamer is None or self.streamer._native.closed() or self._has_compressed:
            return
        waits, pool = stats["timing"]["waits"], stats["pinned_pool"]
        stalled = sum(wait["wait_ns"] for wait in waits if wait["cause"] == "weights")
        frozen = _bytes(weight for weight in self.streamer._weights if not weight.requires_grad)
        has_room = frozen < (pool["limit_bytes"] - pool["reserved_bytes"]) / 2
        if has_room and stalled > _STALLED_SHARE * stats["transfer"]["upload"]["busy_ns"]:
            self._has_compressed = True
            self.streamer.compress()


def _move_state(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """State that was loaded while the model was on the CPU has to follow it."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.device == device and (state := optimizer.state.get(param)):
                move_state(state, param, group, device)
