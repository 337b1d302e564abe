"""Replaces saved_tensors.py."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Iterable

import torch

from ferry import _C
from ferry._runtime import Runtime
from ferry._saved_tensors.hooks import SavedTensors
from ferry.compat._runtimes import runtime

__all__ = ["AsyncSavedTensors", "BudgetedSavedTensors", "storage_key"]

_UNLIMITED = 2**64 - 1

# Programs make new hooks at every step, but a policy learns from the steps before. So the policies
# of hooks that are gone wait here to be used again.
_idle: collections.deque[tuple[Runtime, int, _C.Policy]] = collections.deque(maxlen=32)
_taking = threading.Lock()


def storage_key(tensor: torch.Tensor) -> tuple[str, int]:
    """Equal for the views of one storage, while it is alive."""
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _take_policy(owner: Runtime, budget: int) -> _C.Policy:
    with _taking:
        for entry in reversed(_idle.copy()):
            *_, live_bytes = entry[2].counts()
            if entry[:2] == (owner, budget) and live_bytes == 0 and entry in _idle:
                _idle.remove(entry)
                return entry[2]
    return _C.Policy(owner._native, budget)


class _Hooks(SavedTensors):
    def __init__(self, resident: list[torch.Tensor], budget: int) -> None:
        devices = [tensor.device for tensor in resident]
        owner = runtime(next((d for d in devices if d.type == "cuda"), None))
        self._policy = _take_policy(owner, budget)
        weakref.finalize(self, _idle.append, (owner, budget, self._policy))
        super().__init__(self._policy, resident)


class BudgetedSavedTensors(_Hooks):
    """Keeps `resident_tensors` and up to `keep_bytes` more on the device, and offloads the rest."""

    def __init__(
        self, resident_tensors: Iterable[torch.Tensor] = (), keep_bytes: float = 0
    ) -> None:
        if keep_bytes < 0:
            raise ValueError(f"keep_bytes is {keep_bytes}, but a budget must be nonnegative")
        super().__init__(list(resident_tensors), int(min(keep_bytes, _UNLIMITED)))
        self._earlier_hits, self._earlier_copies, *_ = self._policy.counts()
        self._retained_at_exit = 0

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._retained_at_exit = self._policy.counts()[2]

    @property
    def retained_bytes(self) -> int:
        """What the latest forward pass left on the device, resident tensors aside."""
        return self._policy.counts()[2] or self._retained_at_exit

    @retained_bytes.setter
    def retained_bytes(self, value: int) -> None:
        self._retained_at_exit = value

    @property
    def resident_hits(self) -> int:
        """Saves of resident tensors."""
        return self._policy.counts()[0] - self._earlier_hits

    @resident_hits.setter
    def resident_hits(self, value: int) -> None:
        self._earlier_hits += self.resident_hits - value

    @property
    def cpu_copies(self) -> int:
        """Storages sent to the host."""
        return self._policy.counts()[1] - self._earlier_copies

    @cpu_copies.setter
    def cpu_copies(self, value: int) -> None:
        self._earlier_copies += self.cpu_copies - value


class AsyncSavedTensors(_Hooks):
    """Offloads every saved tensor but the parameters."""

    def __init__(self) -> None:
        super().__init__([], 0)
