"""Replaces memory_buffer.py."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ferry import _C
from ferry._buffers import buffers as _buffers
from ferry.compat._runtimes import runtime
from ferry.errors import Error, InvalidArgumentError, OutOfMemoryError

__all__ = ["MemoryBuffer", "RingMemBuffer", "allocate_mem_buff", "get_mem_buff"]

_MEM_BUFFS: dict[str, MemoryBuffer] = {}


class _RefusalError(Error, AssertionError):
    """The original asserts, and programs may catch that."""


def _print_on_first_rank(text: str) -> None:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()) or (
        distributed.get_rank() == 0
    ):
        print(text, flush=True)


def _check_unused(name: str) -> None:
    if name in _MEM_BUFFS:
        raise _RefusalError(f"memory buffer {name} already allocated.")


def allocate_mem_buff(name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> MemoryBuffer:
    """Makes a buffer that `get_mem_buff` finds."""
    _check_unused(name)
    _MEM_BUFFS[name] = MemoryBuffer(name, numel, dtype, track_usage)
    return _MEM_BUFFS[name]


def get_mem_buff(name: str) -> MemoryBuffer:
    return _MEM_BUFFS[name]


class MemoryBuffer(_buffers.MemoryBuffer):
    """A `ferry.MemoryBuffer` on the current GPU, or on the CPU if there is none."""

    def __init__(self, name: str, numel: int, dtype: torch.dtype, track_usage: bool) -> None:
        spec = _buffers.make_spec(name, numel, dtype, False, 0, track_usage)
        self._adopt(_C.Buffer(runtime()._native, spec, False))

    def _adopt(self, native: _C.Buffer) -> MemoryBuffer:
        super().__init__(native)
        self._samples = 0
        native.share_version(self.data, self._counters[0])
        _print_on_first_rank(
            f"> building the {self.name} memory buffer with {self.numel} num elements and "
            f"{self.dtype} dtype ({self.data.nbytes / 2**20:.1f} MB)..."
        )
        return self

    @property
    def _start(self) -> int:
        return self.numel_in_use()

    @property
    def total_value(self) -> float:
        return float(self._samples * self.numel)

    @property
    def in_use_value(self) -> float:
        return float(round(self.average_usage() * self.total_value)) if self._samples else 0.0

    def _next_view(self, shape: Sequence[int]) -> torch.Tensor:
        # As in the original, all views, `data` and `get_data()` share one version counter.
        return self._native.allocate_within(self._counters[0], shape)

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        try:
            return super().add(tensor)
        except (InvalidArgumentError, OutOfMemoryError) as error:
            raise _RefusalError(str(error)) from None

    def reset(self) -> None:
        # `data` stays the same object, and must not meet a version at which it was saved.
        version = (self.data._version + 1) % (_buffers._STALE // 2)
        super().reset()
        torch._C._autograd._unsafe_set_version_counter((self._counters[0],), (version,))
        self._native.share_version(self.data, self._counters[0])

    def get_data(self) -> torch.Tensor:
        self._samples += self.track_usage
        return super().get_data()

    def print_average_usage(self) -> None:
        if not self.track_usage:
            raise _RefusalError(f'buffer "{self.name}" was made without track_usage')
        usage = f"{100 * self.average_usage():.2f} %" if self._samples else "no samples yet"
        _print_on_first_rank(f" > usage of {self.name} memory buffer: {usage}")


class RingMemBuffer(_buffers.RingMemBuffer):
    """A `ferry.RingMemBuffer` whose buffers `get_mem_buff` finds."""

    def __init__(
        self, name: str, num_buffers: int, numel: int, dtype: torch.dtype, track_usage: bool
    ) -> None:
        spec = _buffers.make_spec(name, numel, dtype, False, 0, track_usage)
        native = _C.Ring(runtime()._native, spec, max(num_buffers, 0), False)
        buffers = [object.__new__(MemoryBuffer)._adopt(each) for each in native.buffers()]
        for buffer in buffers:
            _check_unused(buffer.name)
        _MEM_BUFFS.update((buffer.name, buffer) for buffer in buffers)
        super().__init__(native, buffers)
        self._index = -1

    def get_next_buffer(self) -> _buffers.MemoryBuffer:
        try:
            buffer = super().get_next_buffer()
        except Error as error:
            raise _RefusalError(str(error)) from None
        self._index = (self._index + 1) % self.num_buffers
        return buffer
