"""Megatron's memory buffers, rings and workspaces."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import torch

from ferry import _C
from ferry._buffers.flat_buffers import ParamAndGradBuffer, Params
from ferry.errors import InvalidArgumentError

# A reset moves its views' version counters here, which autograd notices.
_STALE = 1 << 30


def make_spec(
    name: str, numel: int, dtype: torch.dtype, pinned: bool, alignment: int, track_usage: bool
) -> tuple[str, int, torch.dtype, bool, int, bool]:
    if numel < 0 or alignment < 0:
        raise InvalidArgumentError(
            f'buffer "{name}": numel is {numel} and alignment {alignment}; neither may be negative'
        )
    return name, numel, dtype, pinned, alignment, bool(track_usage)


class MemoryBuffer:
    """One allocation that is handed out front to back and taken back all at once. Thread-safe.

    Views are for the stream that is current when they are made. After a reset, new views wait for
    the work on the old ones, on those streams and on any given to `record_stream`.

    Attributes:
        data: The whole buffer. Its address never changes.
    """

    def __init__(self, native: _C.Buffer) -> None:
        self._native = native
        self._lock = threading.Lock()
        with torch.inference_mode(False):
            self.name, self.track_usage, self.data = native.describe()
            # One tensor for each version counter that this round's views have.
            self._counters = [self.data.data]
        self.numel = self.data.numel()
        self.dtype = self.data.dtype

    def __repr__(self) -> str:
        return f"<ferry.MemoryBuffer {self.name!r}: {self.numel_in_use()} of {self.numel} in use>"

    def allocate(self, shape: int | Sequence[int]) -> torch.Tensor:
        """The next free part, uninitialised. In pinned memory it may block after a reset."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.allocate(shape)
        with self._lock:
            return self._next_view((shape,) if isinstance(shape, int) else shape)

    def _next_view(self, shape: Sequence[int]) -> torch.Tensor:
        view = self._native.allocate(shape)
        self._counters.append(view.detach())
        return view

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """The next free part, with a copy of `tensor`. Gradients flow through the copy."""
        if tensor.dtype != self.dtype or tensor.is_meta or tensor.layout != torch.strided:
            raise InvalidArgumentError(
                f'buffer "{self.name}" holds dense {self.dtype}, but the tensor is {tensor.dtype}, '
                f"{tensor.layout}, on {tensor.device}; convert it, or use a buffer of its dtype"
            )
        return self.allocate(tensor.shape).copy_(tensor)

    def get_data(self) -> torch.Tensor:
        """The part in use, with one dimension. With `track_usage` it takes a sample."""
        with self._lock:
            return self._counters[0][: self._native.get_data().numel()]

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Declares that `stream` uses views too. Call it before queuing that work."""
        self._native.record_stream(stream.cuda_stream)

    def reset(self) -> None:
        """Takes everything back. Backward raises if it needs a view from before."""
        with self._lock, torch.inference_mode(False):
            self._native.reset()
            old, self._counters = tuple(self._counters), [self.data.data]
        torch._C._autograd._unsafe_set_version_counter(old, (_STALE,) * len(old))

    @staticmethod
    def is_stale(view: torch.Tensor) -> bool:
        """Whether `view`, or what it is a view of, is from before its buffer's last reset."""
        return view._version >= _STALE

    def is_in_use(self) -> bool:
        return self.numel_in_use() > 0

    def numel_in_use(self) -> int:
        return self._native.stats()[0]

    def high_water_bytes(self) -> int:
        return self._native.stats()[1]

    def average_usage(self) -> float:
        """The mean share in use, from 0 to 1, over the calls of `get_data`. Raises if none."""
        return self._native.average_usage()


class RingMemBuffer:
    """Memory buffers that are used in turn. Thread-safe."""

    def __init__(self, native: _C.Ring, buffers: Iterable[MemoryBuffer]) -> None:
        self._native = native
        self.buffers = list(buffers)
        self.num_buffers = len(self.buffers)

    def get_next_buffer(self) -> MemoryBuffer:
        """Raises if the next buffer has not been reset, and then offers the same one next time."""
        return self.buffers[self._native.next()]


class Buffers:
    """`Runtime.buffers`: buffers and rings by name, workspaces, and flat buffers. Thread-safe."""

    def __init__(self, runtime: _C.Runtime) -> None:
        self._runtime = runtime
        # A buffer has one Python object, which knows all of its views.
        self._buffers: dict[str, MemoryBuffer] = {}

    def _wrap(self, native: _C.Buffer) -> MemoryBuffer:
        buffer = MemoryBuffer(native)
        return self._buffers.setdefault(buffer.name, buffer)

    def allocate(
        self,
        name: str,
        numel: int,
        dtype: torch.dtype,
        *,
        pinned: bool = False,
        alignment: int = 0,
        track_usage: bool = False,
    ) -> MemoryBuffer:
        """A new buffer, whose views start on multiples of `alignment` bytes if that is not 0."""
        spec = make_spec(name, numel, dtype, pinned, alignment, track_usage)
        return self._wrap(_C.Buffer(self._runtime, spec, True))

    def allocate_ring(
        self,
        name: str,
        num_buffers: int,
        numel: int,
        dtype: torch.dtype,
        *,
        pinned: bool = False,
        alignment: int = 0,
        track_usage: bool = False,
    ) -> RingMemBuffer:
        """A new ring, whose buffer `i` is named `f"{name} {i}"`."""
        spec = make_spec(name, numel, dtype, pinned, alignment, track_usage)
        native = _C.Ring(self._runtime, spec, max(num_buffers, 0), True)
        return RingMemBuffer(native, map(self._wrap, native.buffers()))

    def get(self, name: str) -> MemoryBuffer:
        """A buffer from `allocate`, from a ring, or from the config's `buffers` section."""
        return self._buffers.get(name) or self._wrap(_C.Buffer.find(self._runtime, name))

    def get_ring(self, name: str) -> RingMemBuffer:
        native = _C.Ring.find(self._runtime, name)
        return RingMemBuffer(native, map(self._wrap, native.buffers()))

    def remove(self, name: str) -> None:
        """Forgets a buffer or a ring. Its memory is freed once nothing else holds it."""
        try:
            names = [buffer.name for buffer in self.get_ring(name).buffers]
        except FileNotFoundError:
            names = [name]
        _C.remove_buffer(self._runtime, name)
        for each in names:
            self._buffers.pop(each, None)

    def get_tensor(self, shape: Sequence[int], dtype: torch.dtype, name: str) -> torch.Tensor:
        """An uninitialised workspace, as from Megatron's `GlobalMemoryBuffer`.

        There is one for each name and dtype, and it only grows. A request that fits keeps the
        address. One that is served under graph capture freezes it.
        """
        return _C.workspace(self._runtime, name, dtype, shape)

    def freeze(self) -> None:
        """Makes a request that would move a workspace raise."""
        _C.freeze_workspaces(self._runtime, True)

    def unfreeze(self) -> None:
        """Lets workspaces grow again. Delete the graphs that use them first."""
        _C.freeze_workspaces(self._runtime, False)

    def flatten(
        self,
        params: Params,
        *,
        grad_dtype: torch.dtype | None = None,
        data_parallel_size: int = 1,
        bucket_size: int | None = None,
        use_distributed_optimizer: bool = False,
        pad_for_bandwidth: bool = False,
    ) -> ParamAndGradBuffer:
        """Moves trainable parameters, and their gradients, into flat buffers on the device.

        Args:
            params: Parameters of one dtype, or (name, parameter) pairs, in the model's order.
                Frozen ones are left out. With the distributed optimizer, one whose
                `shared_embedding` attribute is true gets a bucket to itself.
            grad_dtype: By default the parameters'.
            data_parallel_size: The number of ranks.
            bucket_size: In elements; by default max(40M, 1M x `data_parallel_size`).
            use_distributed_optimizer: Pads so that every rank gets an equal shard of each bucket.
            pad_for_bandwidth: Also ends buckets on multiples of 65,536 elements.
        """
        if data_parallel_size < 1 or (bucket_size is not None and bucket_size < 1):
            raise InvalidArgumentError(
                f"data_parallel_size is {data_parallel_size} and bucket_size {bucket_size}; "
                "both must be 1 or more"
            )
        rules = data_parallel_size, bucket_size or 0, use_distributed_optimizer, pad_for_bandwidth
        return ParamAndGradBuffer(self._runtime, params, grad_dtype, rules)
