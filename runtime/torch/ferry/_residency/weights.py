"""Takes a module's tensors apart, subclasses included, and puts new values in their place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ferry import _C
from ferry.errors import Error, InvalidArgumentError


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    name: str
    table: dict[str, Any]
    key: str
    tensor: torch.Tensor


def slots(module: torch.nn.Module) -> list[Slot]:
    """Those of `module` and all its descendants. A tied tensor has several."""
    return [
        Slot(f"{prefix}.{key}" if prefix else key, table, key, tensor)
        for prefix, child in module.named_modules()
        for table in (child._parameters, child._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]


def unique(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def is_streamed(tensor: torch.Tensor) -> bool:
    return any(map(_C.is_streamed, leaves(tensor)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether copying its bytes moves it. A subclass with its own `to` has more to move."""
    return _C.is_plain(tensor) and type(tensor).to is torch.Tensor.to


def leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a composite is made of, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [leaf for part in _parts(tensor, names) for leaf in leaves(part)]


def wrappers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A composite, and the composites among its parts. Nothing for any other tensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    names, _ = tensor.__tensor_flatten__()
    return [tensor, *(inner for part in _parts(tensor, names) for inner in wrappers(part))]


def _parts(tensor: torch.Tensor, names: Iterable[str]) -> list[torch.Tensor]:
    """`__tensor_flatten__` may also name objects that are no tensors, such as a device mesh."""
    return [part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)]


def rebuild(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`tensor` with `change` applied to its leaves; itself if none of them changes."""
    if not is_traceable_wrapper_subclass(tensor):
        return change(tensor)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            parts[name] = rebuild(part, change)
    if all(part is getattr(tensor, name) for name, part in parts.items()):
        return tensor
    return type(tensor).__tensor_unflatten__(parts, context, tensor.size(), tensor.stride())


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Tensors made in here are ordinary ones, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _alias(tensor: torch.Tensor, inference: bool) -> torch.Tensor:
    """A dense tensor's memory, as an inference tensor or as an ordinary one."""
    with torch.inference_mode(inference):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        offset = tensor.storage_offset()
        return alias.set_(tensor.untyped_storage(), offset, tensor.shape, tensor.stride())


def give_version_counter(tensor: torch.Tensor) -> None:
    """Turns a dense inference tensor into an ordinary one, so that its changes are counted."""
    if is_dense(tensor) and tensor.is_inference():
        value = _alias(tensor, inference=False)
        _swap_objects(tensor, torch.Tensor._make_subclass(type(tensor), value))


def _swap(tensor: torch.Tensor, value: torch.Tensor) -> Callable[[], None]:
    """Gives the object `tensor` a new value, and returns how to undo that."""
    if is_dense(tensor) and is_dense(value):
        old = tensor.data
        # The tensor keeps its version counter, or its lack of one, which the value has to match.
        inference = tensor.is_inference()
        tensor.data = value if value.is_inference() == inference else _alias(value, inference)
        return lambda: setattr(tensor, "data", old)
    # Assigning to a wrapper's `.data` would leave its parts, and their memory, behind.
    return _swap_objects(tensor, value)


def _swap_objects(tensor: torch.Tensor, value: torch.Tensor) -> Callable[[], None]:
    if isinstance(tensor, torch.nn.Parameter) and not isinstance(value, torch.nn.Parameter):
        value = torch.nn.Parameter(value, tensor.requires_grad)
    else:
        value.requires_grad_(tensor.requires_grad)
    for key, attribute in vars(tensor).items():
        vars(value).setdefault(key, attribute)
    try:
        torch.utils.swap_tensors(tensor, value)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise Error(
            f"a {type(tensor).__name__} of shape {list(tensor.shape)} cannot move while a view, "
            "an autograd graph or a weak reference holds it; drop those first"
        ) from error
    return lambda: torch.utils.swap_tensors(tensor, value)  # type: ignore[no-untyped-call]


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def mark_flat(param: torch.Tensor) -> None:
    """Notes that `param` is part of a flat buffer, for as long as it has this address."""
    vars(param)["_ferry_flat_address"] = param.data_ptr()


def check_not_flat(tensor: torch.Tensor) -> None:
    address = vars(tensor).get("_ferry_flat_address")
    if address and address == tensor.data_ptr():
        raise InvalidArgumentError(
            f"a parameter of shape {list(tensor.shape)} is in a flat buffer, which it would leave; "
            "move the module before flattening it, or move a deep copy"
        )


def assign(changes: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]) -> None:
    """Gives each (tensor, value, gradient) its value and gradient, or changes none of them.

    The tensors stay the same objects, so ties hold and optimizers go on working.
    """
    with contextlib.ExitStack() as undo:
        for tensor, value, grad in changes:
            if (old_grad := grad_of(tensor)) is not None:
                tensor.grad = None
                undo.callback(setattr, tensor, "grad", old_grad)
            if value is not tensor:
                check_not_flat(tensor)
                undo.callback(_swap(tensor, value))
            if grad is not None:
                tensor.grad = grad
                undo.callback(setattr, tensor, "grad", None)
        undo.pop_all()
