"""Replaces tensor_ops.py."""

from __future__ import annotations

import logging

import torch

from ferry._residency import moves
from ferry.compat._runtimes import existing_runtimes, runtime

__all__ = [
    "free_module_storage",
    "logger",
    "move_module_to",
    "pin_module",
    "record_module_stream",
    "replace_buffer",
    "replace_param",
    "zero_buffer",
    "zero_param",
]

logger = logging.getLogger("TensorOps")

_GPUS = ("cuda", "sim")  # The second is the tests' stand-in.


def replace_param(
    module: torch.nn.Module, key: str, new_value: torch.Tensor | torch.nn.Parameter | None
) -> None:
    """Puts a parameter in the old one's place. A plain tensor becomes a frozen parameter."""
    if new_value is None or isinstance(new_value, torch.nn.Parameter):
        module._parameters[key] = new_value
    else:
        module._parameters[key] = torch.nn.Parameter(new_value, requires_grad=False)


def replace_buffer(module: torch.nn.Module, key: str, new_value: torch.Tensor | None) -> None:
    """Puts a buffer in the old one's place."""
    module._buffers[key] = new_value


def zero_param(module: torch.nn.Module, key: str) -> None:
    """Replaces a parameter, if there is one, by one of no elements."""
    if (old := module._parameters.get(key)) is not None:
        replace_param(module, key, moves.emptied(old))


def zero_buffer(module: torch.nn.Module, key: str) -> None:
    """Replaces a buffer, if there is one, by one of no elements."""
    if (old := module._buffers.get(key)) is not None:
        replace_buffer(module, key, moves.emptied(old))


def free_module_storage(module: torch.nn.Module) -> None:
    """As `Runtime.free`."""
    for device in moves.drop_weights(module):
        if device.type in ("cpu", *_GPUS):
            runtime(device)
    # Any of them may have pinned the module.
    for each in existing_runtimes():
        moves.return_unused_memory(each._native)


def move_module_to(
    module: torch.nn.Module, device: torch.device | str, *, non_blocking: bool = False
) -> None:
    """As `Runtime.move`. What comes to the CPU from a GPU lands in pinned memory."""
    target = torch.device(device)
    tensors = moves.tensors_of(module)
    gpu = next((tensor.device for tensor in tensors if tensor.device.type in _GPUS), None)
    if target.type in _GPUS:
        runtime(target).move(module, "device", non_blocking=non_blocking)
    elif target.type == "cpu" and gpu is not None:
        moves.move(runtime(gpu)._native, gpu, tensors, "pinned", non_blocking, leave_cpu=True)
    else:
        moves.relocate(
            tensors,
            lambda storages: [storage.to(target) for storage in storages],
            lambda tensor: moves.to_device(tensor, target),
        )


def pin_module(module: torch.nn.Module) -> None:
    """As `Runtime.pin`."""
    runtime().pin(module)


def record_module_stream(module: torch.nn.Module, stream: torch.cuda.Stream) -> None:
    """As `Runtime.record_stream`."""
    runtime(stream.device).record_stream(module, stream)
