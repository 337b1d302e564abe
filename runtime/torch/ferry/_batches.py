"""Puts the batches of any iterable on the device."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ferry import _C, _tree

# Beyond those uploaded ahead: how many steps the host may be ahead of the device.
_SPARE_SLOTS = 3
# ferry::BatchSchema::kMaxFields.
_MAX_FIELDS = 1024


class _Upload(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    done: torch.Event | None


class _Ring:
    """A staging that is replaced when a batch does not fit it."""

    def __init__(self, runtime: _C.Runtime, slots: int) -> None:
        self._runtime, self._slots = runtime, slots
        self._staging: _C.Staging | None = None
        # The sizes of the fields of each dtype, which go to that dtype's tensors in order.
        self._sizes: dict[torch.dtype, list[int]] = {}
        self._positions: dict[tuple[torch.dtype, int], int] = {}

    def upload(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        counts: dict[torch.dtype, int] = {}
        keys = []
        for tensor in tensors:
            index = counts.get(tensor.dtype, 0)
            counts[tensor.dtype] = index + 1
            keys.append((tensor.dtype, index))
            self._make_room(tensor.dtype, index, tensor.numel())
        if self._staging is None and sum(map(len, self._sizes.values())) > _MAX_FIELDS:
            self._sizes.clear()
            return self.upload(tensors)
        staging = self._staging or self._create()
        fields: list[torch.Tensor | None] = [None] * len(self._positions)
        for key, tensor in zip(keys, tensors, strict=True):
            fields[self._positions[key]] = tensor
        uploaded = staging.upload(tuple(fields), None)
        return [uploaded[self._positions[key]] for key in keys]

    def _make_room(self, dtype: torch.dtype, index: int, size: int) -> None:
        sizes = self._sizes.setdefault(dtype, [])
        if index == len(sizes):
            sizes.append(max(size, 1))
        elif size > sizes[index]:
            sizes[index] = max(size, sizes[index] * 3 // 2)
        else:
            return
        self._staging = None

    def _create(self) -> _C.Staging:
        keys = [(dtype, i) for dtype, sizes in self._sizes.items() for i in range(len(sizes))]
        self._positions = {key: position for position, key in enumerate(keys)}
        fields = [(f"{dtype} #{i}", dtype, self._sizes[dtype][i]) for dtype, i in keys]
        self._staging = _C.Staging(self._runtime, fields, self._slots)
        return self._staging


def _can_stage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
    )


def _dimension_order(tensor: torch.Tensor) -> list[int] | None:
    """The order that makes a channels-last tensor contiguous, so that it keeps its format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    wanted = formats.get(tensor.dim())
    if wanted is None or tensor.is_contiguous() or not tensor.is_contiguous(memory_format=wanted):
        return None
    return [0, *range(2, tensor.dim()), 1]


class _Uploader:
    """Uploads on a stream of its own, so that the copy runs beside the step before."""

    def __init__(self, runtime: _C.Runtime, device: torch.device, ahead: int) -> None:
        self._runtime, self._device, self._slots = runtime, device, ahead + _SPARE_SLOTS
        self._rings: list[_Ring] = []
        self._stream = torch.Stream(device) if device.type == "cuda" and ahead > 0 else None

    def start(self, batch: Any) -> _Upload:
        host = [tensor for tensor in _tree.tensors(batch) if _can_stage(tensor)]
        with self._stream or contextlib.nullcontext():
            tensors = self._upload(host)
        uploaded = iter(tensors)

        def replace(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return next(uploaded) if _can_stage(leaf) else leaf.to(self._device)

        done = None if self._stream is None else self._stream.record_event()
        return _Upload(_tree.map_leaves(replace, batch), tensors, done)

    def _upload(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        orders = [_dimension_order(tensor) for tensor in tensors]
        dense = [t if o is None else t.permute(o) for t, o in zip(tensors, orders, strict=True)]
        uploaded = []
        for ring, start in enumerate(range(0, len(dense), _MAX_FIELDS)):
            if ring == len(self._rings):
                self._rings.append(_Ring(self._runtime, self._slots))
            uploaded += self._rings[ring].upload(dense[start : start + _MAX_FIELDS])
        return [t if o is None else t.movedim(-1, 1) for t, o in zip(uploaded, orders, strict=True)]

    def finish(self, upload: _Upload) -> Any:
        if upload.done is not None:
            consumer = torch.accelerator.current_stream(self._device)
            consumer.wait_event(upload.done)
            for tensor in upload.tensors:
                tensor.record_stream(consumer)
        return upload.batch


def on_device(
    runtime: _C.Runtime, device: torch.device, source: Iterator[Any], ahead: int
) -> Iterator[Any]:
    uploader = _Uploader(runtime, device, ahead)
    pending: collections.deque[_Upload] = collections.deque()
    failure = None
    while True:
        try:
            pending.append(uploader.start(next(source)))
        except StopIteration:
            break
        except Exception as error:
            # It is raised where a plain loop would meet it: after the batches before it.
            failure = error
            break
        if len(pending) > ahead:
            yield uploader.finish(pending.popleft())
    while pending:
        yield uploader.finish(pending.popleft())
    if failure is not None:
        raise failure
