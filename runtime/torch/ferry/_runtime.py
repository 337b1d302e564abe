"""The runtime, from which all else is made."""

from __future__ import annotations

import atexit
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch

from ferry import _C, _config
from ferry._buffers.buffers import Buffers
from ferry._config import Config
from ferry._optimizer.offloaded import OffloadedOptimizer
from ferry._readback import Future, Readback, Values
from ferry._residency import moves
from ferry._residency.moves import Checkpoint, Space
from ferry._residency.streaming import WeightStreamer
from ferry._saved_tensors import hooks
from ferry._saved_tensors.hooks import Placement, SavedTensors
from ferry._staging import batches
from ferry._staging.batches import Batches
from ferry._staging.staging import Field, Staging
from ferry.errors import Error, InvalidArgumentError

Path: TypeAlias = str | os.PathLike[str]
Device: TypeAlias = torch.device | str | int | None
_Batch = TypeVar("_Batch")

_alive: weakref.WeakSet[_C.Runtime] = weakref.WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    """Writes traces and profiles, since Python does not destroy every object as it exits."""
    for native in list(_alive):
        try:
            native.flush()
        except Error as error:
            print(f"ferry: {error}", file=sys.stderr)


def resolve_device(device: Device) -> torch.device:
    """Returns the CPU or a numbered CUDA device. None is the current GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "sim":  # The tests' stand-in for a GPU, which they register with PyTorch.
        return torch.device("sim", device.index or 0)
    if device.type != "cuda":
        raise InvalidArgumentError(f'Ferry runs on "cuda" and "cpu", not on "{device}"')
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise Error(
            f'"{device}" was asked for, but PyTorch {torch.__version__} sees {count} GPUs; '
            'device="cpu" runs without one'
        )
    torch.cuda.init()  # type: ignore[no-untyped-call]
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


class Runtime:
    """Ferry's components for one device. Make one for each GPU, and so for each rank.

    Device memory comes from PyTorch's allocator, and every call is ordered on PyTorch's current
    stream. Thread-safe. Whatever it makes may outlive it.

    Args:
        config: A `ferry.RuntimeConfig` as text, JSON, binary or a dict, or the path of a file.
        device: By default the current GPU, or the CPU if there is none. On the CPU, its tensors
            stand in for the device's.
    """

    def __init__(self, config: Config = "", device: Device = None) -> None:
        self._device = resolve_device(device)
        self._native = _C.Runtime(*_config.encode(config), str(self._device))
        _alive.add(self._native)
        self._policy = _C.Policy(self._native, None)
        self._buffers = Buffers(self._native)
        self._streamers: weakref.WeakSet[WeightStreamer] = weakref.WeakSet()
        # A scope has no effect on a pass that `attach` leaves unmanaged.
        self._has_scopes = False
        self._before_scope: Callable[[], Callable[[], None] | None] = lambda: None

    def __repr__(self) -> str:
        return f"<ferry.Runtime on {self._device}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Runtime:
        """A runtime stands for its device, so copies of a module that holds one share it."""
        return self

    @property
    def device(self) -> torch.device:
        return self._device

    def saved_tensors(
        self, resident: Iterable[torch.Tensor] | torch.nn.Module = ()
    ) -> SavedTensors:
        """A context in which what autograd saves is held within `saved_tensors.device_budget`.

        Args:
            resident: Tensors that stay on the device whatever Ferry does, and so are neither moved
                nor counted. Parameters and their views are recognised without it. A module
                stands for its parameters and buffers.
        """
        if isinstance(resident, torch.nn.Module):
            resident = [*resident.parameters(), *resident.buffers()]
        held = [resident] if isinstance(resident, torch.Tensor) else list(resident)
        for streamer in list(self._streamers):
            held += streamer._kept_leaves()
        if self._device.type == "cuda":
            self._policy.set_usable_share(torch.cuda.get_per_process_memory_fraction(self._device))
        return SavedTensors(self._policy, held)

    def scope(self, tag: str, placement: Placement = "auto") -> AbstractContextManager[None]:
        """A context, or decorator, that tags what this thread saves for `saved_tensors.rules`.

        Scopes nest. A placement other than "auto" overrides the rules: "keep" stays on the device,
        "offload" goes to the host, and "exclude" stays without counting against the budget.
        """
        self._has_scopes = True
        if manage := self._before_scope():
            manage()
        return hooks.scope(self._policy, tag, placement)

    def staging(self, fields: Iterable[Field] = (), slots: int | None = None) -> Staging:
        """A ring of pinned slots for batches. The defaults are the config's `loader` section."""
        return Staging(self._native, fields, slots)

    def batches(self, source: Iterable[_Batch], ahead: int = 1) -> Batches[_Batch]:
        """The batches of `source`, such as a `DataLoader`, with their tensors on the device.

        The result stands in for the source: each loop over it is a new epoch, and it has the
        source's length. It also takes `next()` and `close()`. A batch is any nesting of sequences,
        mappings and dataclasses, and may change in shape and structure. `ahead` batches are taken
        early and uploaded beside the current step. Any other object is moved by its own
        `to(device)`, and refused if it has tensors but no `to`.
        """
        if ahead < 0:
            raise InvalidArgumentError(f"ahead is {ahead}, and must be 0 or more")
        return batches.on_device(self._native, self._device, source, ahead)

    def readback(self, lag: int | None = None) -> Readback:
        """A handler that delivers values `lag` steps late; by default `readback.lag`."""
        return Readback(self._native, lag)

    def to_host(self, values: Values) -> Future:
        """Starts to read back a tensor or a dict, as they are now. Does not block."""
        return Future(self._native, values)

    @property
    def buffers(self) -> Buffers:
        """Memory buffers and rings by name, workspaces, and flat parameter buffers."""
        return self._buffers

    def move(self, module: torch.nn.Module, to: Space, *, non_blocking: bool = False) -> None:
        """Moves a module's parameters, gradients and buffers, wholly or not at all.

        Each storage moves once, so ties and views survive. The tensors stay the same objects.

        Args:
            module: Its descendants move too.
            to: "device", or the host's "pinned" or "pageable" memory. Pinned is the fast one.
            non_blocking: Returns once the copies are queued, as in `Tensor.to`.
        """
        moves.move(self._native, self._device, moves.tensors_of(module), to, non_blocking)

    def pin(self, module: torch.nn.Module) -> None:
        """Moves those of a module's weights that are in pageable memory to pinned memory."""
        moves.pin(self._native, module)

    def free(self, module: torch.nn.Module) -> None:
        """Replaces a module's weights by empty tensors, and returns their memory to the system.

        Stalls the device. A weight that is held elsewhere, as by an optimizer, lives on there.
        """
        moves.drop_weights(module)
        moves.return_unused_memory(self._native)

    def record_stream(self, module: torch.nn.Module, stream: torch.cuda.Stream) -> None:
        """Keeps the memory of a module's weights from being reused while `stream` reads it."""
        moves.record_stream(self._native, module, stream)

    def stream_weights(
        self,
        blocks: Iterable[torch.nn.Module],
        device_budget: int | str | None = None,
        *,
        model: torch.nn.Module | None = None,
        keep: Iterable[torch.Tensor] = (),
    ) -> WeightStreamer:
        """Keeps the blocks' weights in pinned memory, and brings each to the device as it runs.

        Args:
            blocks: In forward order, such as a transformer's layers.
            device_budget: Bytes, or a size such as "8GiB"; by default `residency.device_budget`.
            model: What it has outside the blocks moves to the device, outside the budget.
            keep: Tensors of the blocks that do likewise, such as adapters that are trained.
        """
        streamer = WeightStreamer(self._native, self._device, blocks, device_budget, model, keep)
        self._streamers.add(streamer)
        return streamer

    def offload_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        device_budget: int | str | None = None,
        *,
        update_in_backward: int = 0,
    ) -> OffloadedOptimizer:
        """Keeps the optimizer's state in pinned memory. Its updates still run on the device.

        `optimizer.step()`, `state_dict()` and `load_state_dict()` work as before. The gradients of
        streamed weights leave the device too, so call `stream_weights` first.

        Args:
            optimizer: One of `torch.optim`'s that updates each parameter by itself.
            device_budget: The device memory that the state passes through: bytes, or a size such
                as "2GiB". By default 40% of the state, and at most 3 GiB.
            update_in_backward: The number of backward passes in a step, to update during the last
                of them. The loop must not clip or otherwise use the gradients.
        """
        return OffloadedOptimizer(
            self._native,
            self._device,
            optimizer,
            device_budget,
            update_in_backward,
            self._streamers,
        )

    def load_safetensors(self, path: Path) -> Checkpoint:
        """Reads a file, a sharded checkpoint's index or their folder straight into pinned memory.

        `model.load_state_dict(checkpoint, assign=True)` then adopts the tensors without a copy.
        """
        return moves.load_safetensors(self._native, path)

    def stats(self) -> dict[str, Any]:
        """A `ferry.RuntimeStats`, with the proto's field names. Does not block."""
        stats: dict[str, Any] = json.loads(self._native.stats())
        return stats

    def summary(self) -> str:
        """One line for a training log."""
        return self._native.summary()

    def advice(self) -> list[str]:
        """What to change in the config, the most valuable first."""
        return self._native.advice().splitlines()

    def reset_peaks(self) -> None:
        """Starts every peak in `stats()` afresh."""
        self._native.reset_peaks()

    def trim(self) -> None:
        """Returns unused pinned memory to the system. Stalls the device."""
        self._native.trim()

    def write_trace(self, path: Path = "") -> None:
        """Writes the timeline, for Perfetto, to `path` or `trace.path`. The latter must be set."""
        self._native.write_trace(os.fsencode(path))

    def write_profile(self, path: Path = "") -> None:
        """Writes the last step, for `ferryctl plan`, to `path` or `trace.profile_path`."""
        self._native.write_profile(os.fsencode(path))
