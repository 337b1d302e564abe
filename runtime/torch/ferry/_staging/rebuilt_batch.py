"""Puts the leaves of one batch on the device, each in the way that suits its kind."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch

from ferry import _C, _tree
from ferry._staging.snapshot import ATOMS, Snapshot, await_copies, is_data, strided_parts
from ferry.errors import InvalidArgumentError

# How many references deep to look for an object's tensors.
_DEPTH = 3


class RebuiltBatch:
    """A batch that `_C.Epoch` cannot rebuild itself. `hand_over` may be interrupted and repeated.

    Each dense CPU tensor is replaced by a fresh one on the device, and the pair is added to
    `uploads`. Any other leaf that has to move is borrowed: it moves by its own `to`, on the
    consumer's stream, when the batch is handed over.
    """

    def __init__(self, device: torch.device, batch: Any, uploads: list[_C._UploadPart]) -> None:
        self._device = device
        self._borrowed: dict[int, Any] = {}
        self._batch = _tree.map_batch(functools.partial(self._replace, uploads), batch)
        # Whether the batch still shows memory that its source may overwrite.
        self.borrows = bool(self._borrowed)

    def hand_over(self, other_stream: bool) -> Any:
        """Returns the batch. `other_stream` says that it was made on another than the current."""
        if not self._borrowed:
            return self._batch
        if other_stream:
            consumer = torch.accelerator.current_stream(self._device)
            for tensor in self._borrowed_device_memory():
                tensor.record_stream(consumer)
        return _tree.map_batch(self._move, self._batch)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._device, self._borrowed.values())

    def _replace(self, uploads: list[_C._UploadPart], leaf: Any) -> Any:
        kind = type(leaf)
        if kind in ATOMS:
            return leaf
        if isinstance(leaf, torch.Tensor):
            if _is_dense_data(leaf):
                return self._stage(uploads, leaf)
        elif not callable(getattr(kind, "to", None)):
            return _pass_through(leaf)
        self._borrowed[id(leaf)] = leaf
        return leaf

    def _stage(self, uploads: list[_C._UploadPart], tensor: torch.Tensor) -> torch.Tensor:
        kind = type(tensor)
        source = tensor if kind is torch.Tensor else tensor.as_subclass(torch.Tensor)
        target = torch.empty_like(source, device=self._device)
        uploads.append((source, target))
        if kind is torch.Tensor:
            return target
        wrapped = target.as_subclass(kind)
        vars(wrapped).update(vars(tensor))
        return wrapped

    def _move(self, leaf: Any) -> Any:
        moved = leaf.to(self._device) if id(leaf) in self._borrowed else None
        return leaf if moved is None else moved

    def _borrowed_device_memory(self) -> Iterator[torch.Tensor]:
        for tensor in _tensors_in(self._borrowed, 2 * _DEPTH, into_objects=True):
            yield from (part for part in strided_parts(tensor) if part.device == self._device)


def set_aside(device: torch.device, batch: Any) -> tuple[Any, Snapshot]:
    """A copy of `batch` on the host, and a snapshot of the leaves that it still borrows."""
    copies: list[_C._UploadPart] = []
    rebuilt = RebuiltBatch(torch.device("cpu"), batch, copies)
    for source, target in copies:
        await_copies(device, source)
        target.copy_(source)
    return rebuilt._batch, Snapshot(device, rebuilt._borrowed.values())


def _is_dense_data(tensor: torch.Tensor) -> bool:
    """Whether to move the tensor is to copy its elements, and nothing more."""
    kind = type(tensor)
    if kind is not torch.Tensor and (
        kind.to is not torch.Tensor.to
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or hasattr(kind, "__slots__")
        or isinstance(tensor, torch.nn.Parameter)
        or _holds_tensors(vars(tensor))
    ):
        return False
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
    )


def _pass_through(leaf: Any) -> Any:
    """Takes what is neither a tensor nor a container, and has no `to`."""
    if not callable(leaf) and _holds_tensors(leaf):
        raise InvalidArgumentError(
            f"a batch has a {type(leaf).__name__} with tensors in it, which cannot be moved; "
            "use a sequence, mapping or dataclass, or give it a to(device) method"
        )
    # An array stays on the host, where its source may overwrite it with the next batch.
    is_array = isinstance(leaf, _tree.BUFFERS) or hasattr(type(leaf), "__array_interface__")
    return copy.copy(leaf) if is_array else leaf


def _holds_tensors(holder: object) -> bool:
    return next(_tensors_in(holder, _DEPTH, into_objects=False), None) is not None


def _tensors_in(holder: object, depth: int, into_objects: bool) -> Iterator[torch.Tensor]:
    """Looks in attributes, slots and items, and in the plain containers among those."""
    for held in gc.get_referents(holder) if depth > 0 else ():
        if isinstance(held, torch.Tensor):
            yield held
        elif isinstance(held, (dict, list, tuple)) or (into_objects and is_data(held)):
            yield from _tensors_in(held, depth - 1, into_objects)
