"""What `attach` reads from a model: its device, its blocks and its size."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ferry.errors import InvalidArgumentError

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The one GPU that some of `tensors` are on, or else the CPU."""
    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise InvalidArgumentError(
            f"the model is on {names}, and ferry.attach manages one GPU; attach each part by itself"
        )
    return devices.pop() if devices else torch.device("cpu")


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost repeated parts of a model, such as a transformer's layers."""
    kinds = collections.Counter(type(child) for child in module.children())
    for key, child in module.named_children():
        # TorchScript modules take no hooks.
        if isinstance(child, torch.jit.ScriptModule):
            continue
        inner = list(blocks(child, _join(name, key)))
        repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
        if repeated and child._modules and not (isinstance(child, _CONTAINERS) and inner):
            yield _join(name, key), child
        else:
            yield from inner


def entry_points(model: nn.Module, block_names: Iterable[str]) -> list[nn.Module]:
    """The model and the parts around its blocks, any of which a program may call."""
    names = {""}
    for name in block_names:
        names.update(itertools.accumulate(name.split(".")[:-1], _join))
    return list(dict.fromkeys(model.get_submodule(name) for name in sorted(names)))


def lasting_bytes(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> int:
    """The size of the weights, their gradients, the buffers and the optimizer's state."""
    states = optimizer.state.values() if optimizer is not None else ()
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [weight for weight in model.parameters() if weight.requires_grad]
    tensors += [value for state in states for value in state.values() if torch.is_tensor(value)]
    return size_of(tensors)


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if not nn.parameter.is_lazy(t))


def elements(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel()
    if isinstance(value, dict):
        value = tuple(value.values())
    return sum(map(elements, value)) if isinstance(value, tuple | list) else 0
