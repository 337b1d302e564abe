"""Notices a change to the leaves of a batch that is waiting to be read."""

from __future__ import annotations

import gc
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ferry import _tree
from ferry.errors import InvalidArgumentError

ATOMS = frozenset({bool, bytes, float, int, str, type(None)})
# How many references deep to look for what a leaf holds.
_DEPTH = 6


class Snapshot:
    """A copy on the host of the tensors, arrays, numbers and strings that some leaves hold."""

    def __init__(self, device: torch.device, leaves: Iterable[Any]) -> None:
        self._device, self._leaves = device, list(leaves)
        # A graph capture forbids reading the device, which leaves only its tensors' versions.
        self._by_version = _is_capturing(device)
        self._values = list(self._read())

    def require_unchanged(self) -> None:
        # No batch is handed over during a capture, so the check can wait.
        if _is_capturing(self._device):
            return
        values = list(self._read())
        if len(values) != len(self._values) or not all(map(_is_same, values, self._values)):
            raise InvalidArgumentError(
                "a step changed a part of the next batch that moves by its own to(), after the "
                "source had yielded it; yield a copy of that part, or pass ahead=0"
            )

    def _read(self) -> Iterator[Any]:
        for held in _contents(self._leaves, _DEPTH, {}):
            if isinstance(held, torch.Tensor):
                yield from map(self._read_tensor, strided_parts(held))
            elif isinstance(held, _tree.BUFFERS):
                yield bytes(held)
            elif type(held) in ATOMS:
                yield held
            else:
                yield held.tobytes()

    def _read_tensor(self, tensor: torch.Tensor) -> Any:
        if self._by_version and not tensor.is_cpu:
            return None if tensor.is_inference() else tensor._version
        # The memory of an opaque wrapper is in its attributes.
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
            await_copies(self._device, tensor)
            dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            copy = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
            return copy.view(-1).view(torch.uint8)


def await_copies(device: torch.device, tensor: torch.Tensor) -> None:
    """A non_blocking copy may still be filling a pinned tensor."""
    if device.type != "cpu" and tensor.is_pinned() and not _is_capturing(device):
        torch.accelerator.synchronize(device)


def strided_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors in whose memory `tensor` lies."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if torch.is_tensor(each) for part in strided_parts(each)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values() if tensor.is_nested else tensor]


def is_data(held: object) -> bool:
    return hasattr(type(held), "to") or not (callable(held) or isinstance(held, types.ModuleType))


def _contents(objects: Iterable[Any], depth: int, seen: dict[int, Any]) -> Iterator[Any]:
    """The tensors, arrays and atoms among `objects` and in them, in a fixed order."""
    for held in objects:
        kind = type(held)
        is_array = hasattr(kind, "__array_interface__") and hasattr(kind, "tobytes")
        if kind in ATOMS or is_array or isinstance(held, _tree.BUFFERS):
            yield held
        elif id(held) not in seen and is_data(held):
            seen[id(held)] = held
            # Asking for it makes the dict, so an object has the same referents every time.
            attributes = getattr(held, "__dict__", {})
            if isinstance(held, torch.Tensor):
                yield held
                inner = [each for each in attributes.values() if isinstance(each, torch.Tensor)]
            else:
                inner = gc.get_referents(held)
            if depth > 0:
                yield from _contents(inner, depth - 1, seen)
            elif inner:
                warnings.warn(
                    f"a batch that was taken early holds a {kind.__name__} too many references "
                    "deep to check; pass ahead=0 if a step may change it",
                    stacklevel=1,
                )


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a is b or a == b


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
