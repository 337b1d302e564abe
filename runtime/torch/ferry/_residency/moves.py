"""Moves, pins and frees a module's weights."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias, get_args

import torch
from torch.nn.parameter import is_lazy

from ferry import _C
from ferry._residency import weights
from ferry.errors import InvalidArgumentError

# In the order of FerrySpace.
Space: TypeAlias = Literal["device", "pinned", "pageable"]
_SPACES = get_args(Space)

_CopyStorages: TypeAlias = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return weights.unique(slot.tensor for slot in weights.slots(module))


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def relocate(
    tensors: Iterable[torch.Tensor],
    copy_storages: _CopyStorages,
    copy_opaque: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Puts copies in the place of `tensors` and their gradients, wholly or not at all.

    Args:
        tensors: Distinct objects.
        copy_storages: Gets each storage once, as bytes. It returns their copies; one that is not
            to move comes back at its address.
        copy_opaque: Copies a tensor that cannot be taken apart, or returns it.
    """
    with weights.untracked():
        # Streamed weights are in pinned memory, and reach the device by themselves.
        tensors = [tensor for tensor in tensors if not weights.is_streamed(tensor)]
        # A lazy tensor has only an empty placeholder, whose device it will be made on.
        lazy = [(tensor, tensor.data) for tensor in tensors if is_lazy(tensor)]
        pairs = [(tensor, weights.grad_of(tensor)) for tensor in tensors if not is_lazy(tensor)]
        pairs += [(placeholder, None) for _, placeholder in lazy]
        sources = {
            leaf.untyped_storage()._cdata: _whole_storage(leaf)
            for pair in pairs
            for tensor in pair
            if tensor is not None
            for leaf in weights.leaves(tensor)
            if weights.is_dense(leaf)
        }
        copies = dict(zip(sources, copy_storages(list(sources.values())), strict=True))

        def copy(leaf: torch.Tensor) -> torch.Tensor:
            if not weights.is_dense(leaf):
                return copy_opaque(leaf)
            key = leaf.untyped_storage()._cdata
            new, old = copies[key], sources[key]
            if (new.device, new.data_ptr()) == (old.device, old.data_ptr()):
                return leaf
            offset = new.storage_offset() // leaf.element_size() + leaf.storage_offset()
            view = torch.empty(0, dtype=leaf.dtype, device=new.device)
            return view.set_(new.untyped_storage(), offset, leaf.shape, leaf.stride())

        weights.assign(
            [
                (t, weights.rebuild(t, copy), None if g is None else weights.rebuild(g, copy))
                for t, g in pairs
            ]
        )
        for tensor, placeholder in lazy:
            tensor.data = placeholder


def move(
    runtime: _C.Runtime,
    device: torch.device,
    tensors: Iterable[torch.Tensor],
    to: Space,
    non_blocking: bool,
    leave_cpu: bool = False,
) -> None:
    """Moves `tensors` to a space of the runtime. Those on another GPU go through PyTorch."""
    if to not in _SPACES:
        raise InvalidArgumentError(f"the destination {to!r} is not one of {_SPACES}")
    tensors = list(tensors)
    if to == "pageable" and any(map(weights.is_streamed, tensors)):
        raise InvalidArgumentError("streamed weights stay pinned; close their streamer first")
    target = device if to == "device" else torch.device("cpu")

    def is_ours(storage: torch.Tensor) -> bool:
        return not leave_cpu if storage.is_cpu else storage.device == device

    def copy_storages(storages: list[torch.Tensor]) -> list[torch.Tensor]:
        ours = list(filter(is_ours, storages))
        homes = _C.Weights(runtime, ours, True)
        homes.move(_SPACES.index(to), not non_blocking)
        moved = map(homes.get, range(len(ours)))
        return [next(moved) if is_ours(each) else each.to(target) for each in storages]

    relocate(tensors, copy_storages, lambda tensor: to_device(tensor, target))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def pin(runtime: _C.Runtime, module: torch.nn.Module) -> None:
    def copy_storages(storages: list[torch.Tensor]) -> list[torch.Tensor]:
        homes = _C.Weights(runtime, [each for each in storages if each.is_cpu], False)
        homes.pin()
        pinned = map(homes.get, range(len(storages)))
        return [next(pinned) if each.is_cpu else each for each in storages]

    def skip(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            warnings.warn(
                f"a {type(tensor).__name__} with layout {tensor.layout} stays unpinned: Ferry pins "
                "dense tensors, and subclasses that have __tensor_flatten__",
                stacklevel=2,
            )
        return tensor

    relocate(tensors_of(module), copy_storages, skip)


def emptied(tensor: torch.Tensor) -> torch.Tensor:
    """What stands in for a freed weight: no elements, on the CPU."""
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(empty, requires_grad=False)
    return empty


def drop_weights(module: torch.nn.Module) -> set[torch.device]:
    """Empties every slot, and returns where the weights were."""
    slots = weights.slots(module)
    empties = {id(slot.tensor): emptied(slot.tensor) for slot in slots}
    for slot in slots:
        slot.table[slot.key] = empties[id(slot.tensor)]
    for child in module.modules():
        if isinstance(child, torch.nn.RNNBase):
            child._init_flat_weights()  # It keeps a second list of its weights.
    return {slot.tensor.device for slot in slots}


def return_unused_memory(runtime: _C.Runtime) -> None:
    _C.return_unused_memory(runtime)
    torch.cuda.empty_cache()


def record_stream(runtime: _C.Runtime, module: torch.nn.Module, stream: torch.cuda.Stream) -> None:
    for tensor in tensors_of(module):
        for leaf in weights.leaves(tensor):
            if leaf.is_cpu:
                _C.record_pooled(runtime, leaf, stream.cuda_stream)
            elif _C.is_plain(leaf):
                _C.record_allocation(leaf, stream.cuda_stream)
            elif leaf.is_cuda:
                leaf.detach().record_stream(stream)


class Checkpoint(dict[str, torch.Tensor]):
    """Tensors by name, with the file's `metadata`."""

    metadata: dict[str, str]


# Types that the library reads as bytes.
_BYTE_DTYPES = {
    "F4": torch.float4_e2m1fn_x2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


def load_safetensors(runtime: _C.Runtime, path: str | os.PathLike[str]) -> Checkpoint:
    tensors, metadata = _C.load_safetensors(runtime, os.fsencode(path))
    checkpoint = Checkpoint(
        (name, tensor.view(_BYTE_DTYPES[dtype]) if dtype in _BYTE_DTYPES else tensor)
        for name, dtype, tensor in tensors
    )
    checkpoint.metadata = metadata
    return checkpoint
