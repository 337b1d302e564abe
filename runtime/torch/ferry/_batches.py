"""Puts the batches of any iterable on the device."""

from __future__ import annotations

import collections
import gc
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ferry import _C, _tree
from ferry.errors import InvalidArgumentError

# Beyond those uploaded ahead: how many steps the host may be ahead of the device.
_SPARE_SLOTS = 3
# ferry::BatchSchema::kMaxFields.
_MAX_FIELDS = 1024


class _Upload(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    # The stream that the tensors were allocated on, and the end of their upload on another.
    owner: torch.Stream | None = None
    done: torch.Event | None = None


# What a forked child holds on to, because PyTorch aborts if one destroys a CUDA event.
_inherited: list[_Upload] = []


def _field_name(key: tuple[torch.dtype, int]) -> str:
    return f"{key[0]} #{key[1]}"


class _Ring:
    """A staging that is replaced when a batch does not fit it."""

    def __init__(self, runtime: _C.Runtime, slots: int) -> None:
        self._runtime, self._slots = runtime, slots
        self._staging: _C.Staging | None = None
        # The sizes of the fields of each dtype, which go to that dtype's tensors in order.
        self._sizes: dict[torch.dtype, list[int]] = {}
        self._positions: dict[tuple[torch.dtype, int], int] = {}

    def upload(self, tensors: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        counts: dict[torch.dtype, int] = {}
        keys = []
        for tensor in tensors:
            index = counts.get(tensor.dtype, 0)
            counts[tensor.dtype] = index + 1
            keys.append((tensor.dtype, index))
            self._make_room(tensor.dtype, index, tensor.numel())
        if self._staging is None and sum(map(len, self._sizes.values())) > _MAX_FIELDS:
            self._sizes.clear()
            self.upload(tensors, targets)
            return
        staging = self._staging or self._create()
        fields: list[torch.Tensor | None] = [None] * len(self._positions)
        for key, tensor in zip(keys, tensors, strict=True):
            fields[self._positions[key]] = tensor
        staging.upload(tuple(fields), dict(zip(map(_field_name, keys), targets, strict=True)))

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
        fields = [(_field_name((dtype, i)), dtype, self._sizes[dtype][i]) for dtype, i in keys]
        self._staging = _C.Staging(self._runtime, fields, self._slots)
        return self._staging


def _can_stage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
    )


def _as_stored(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` with its dimensions in the order in which those of the dense `like` are stored."""
    if like.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))


def _holds_tensors(holder: object, depth: int = 3) -> bool:
    """Looks in attributes, slots and items, and in the plain containers among those."""
    return depth > 0 and any(
        isinstance(held, torch.Tensor)
        or (isinstance(held, (dict, list, tuple)) and _holds_tensors(held, depth - 1))
        for held in gc.get_referents(holder)
    )


def _move_object(leaf: Any, device: torch.device) -> Any:
    """Moves what is neither a tensor nor a known container."""
    if callable(getattr(type(leaf), "to", None)):
        moved = leaf.to(device)
        return leaf if moved is None else moved
    if not callable(leaf) and _holds_tensors(leaf):
        raise InvalidArgumentError(
            f"a batch has a {type(leaf).__name__} with tensors in it, which cannot be moved; "
            "use a list, tuple, mapping or dataclass, or give it a to(device) method"
        )
    return leaf


class _Uploader:
    """Uploads on a stream of its own, so that the copy runs beside the step before.

    The targets are allocated on the consumer's stream, and so need no record_stream. With it, a
    forked DataLoader worker would abort if its garbage collector freed an inherited batch.
    """

    def __init__(self, runtime: _C.Runtime, device: torch.device, ahead: int) -> None:
        self._runtime, self._device, self._slots = runtime, device, ahead + _SPARE_SLOTS
        self._rings: list[_Ring] = []
        self._stream = torch.Stream(device) if device.type == "cuda" and ahead > 0 else None

    def start(self, batch: Any) -> _Upload:
        sources: list[torch.Tensor] = []
        targets: list[torch.Tensor] = []

        def replace(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return _move_object(leaf, self._device)
            if not _can_stage(leaf):
                return leaf.to(self._device)
            target = torch.empty_like(leaf, device=self._device)
            sources.append(_as_stored(leaf, target))
            targets.append(_as_stored(target, target))
            return target

        batch = _tree.map_leaves(replace, batch)
        if self._stream is None:
            self._upload(sources, targets)
            return _Upload(batch, targets)
        owner = torch.accelerator.current_stream(self._device)
        self._stream.wait_stream(owner)
        try:
            with self._stream:
                self._upload(sources, targets)
        except BaseException:
            owner.wait_stream(self._stream)
            raise
        return _Upload(batch, targets, owner, self._stream.record_event())

    def _upload(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        for ring, start in enumerate(range(0, len(sources), _MAX_FIELDS)):
            if ring == len(self._rings):
                self._rings.append(_Ring(self._runtime, self._slots))
            part = slice(start, start + _MAX_FIELDS)
            self._rings[ring].upload(sources[part], targets[part])

    def finish(self, upload: _Upload) -> Any:
        """Returns the batch, which may now be used on the current stream, or dropped."""
        if upload.owner is not None and upload.done is not None:
            upload.owner.wait_event(upload.done)
            consumer = torch.accelerator.current_stream(self._device)
            if consumer != upload.owner:
                consumer.wait_stream(upload.owner)
                for tensor in upload.tensors:
                    tensor.record_stream(consumer)
        return upload.batch


def on_device(
    runtime: _C.Runtime, device: torch.device, source: Iterator[Any], ahead: int
) -> Iterator[Any]:
    uploader, process = _Uploader(runtime, device, ahead), os.getpid()
    pending: collections.deque[_Upload] = collections.deque()
    try:
        while True:
            try:
                pending.append(uploader.start(next(source)))
            except StopIteration:
                break
            except Exception:
                # It is raised where a plain loop would meet it: after the batches before it.
                while pending:
                    yield uploader.finish(pending.popleft())
                raise
            if len(pending) > ahead:
                yield uploader.finish(pending.popleft())
        while pending:
            yield uploader.finish(pending.popleft())
    finally:
        if os.getpid() == process:
            # A loop that ends early drops batches that are still being written.
            while pending:
                uploader.finish(pending.popleft())
        else:
            _inherited.extend(pending)
