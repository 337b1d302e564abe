"""Keeps the hooks of `attach` out of compiled graphs, and warns where it cannot."""

from __future__ import annotations

import copyreg
import functools
import warnings
from typing import Any

import torch
from torch import nn


@functools.cache
def _with_own_forward(base: Any) -> type:
    """A subclass that differs only in where its `forward` is defined. Copies are of `base`."""

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return base.forward(self, *arguments, **keywords)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:
            return base.__reduce_ex__(self, protocol)
        return vars(copyreg)["_reconstructor"], (base, object, None), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    subclass = type(base.__name__, (base,), members | {"_ferry_base": base})
    return subclass


def keep_hooks_out_of_graphs(model: nn.Module) -> None:
    """`torch.compile` traces the hooks of PyTorch's own modules, such as `nn.Sequential`."""
    if model._modules and type(model).__module__.startswith("torch.nn.modules."):
        base: Any = type(model)
        model.__class__ = _with_own_forward(base)


def restore_class(model: nn.Module) -> None:
    model.__class__ = vars(type(model)).get("_ferry_base", type(model))


def warn_if_unmanaged() -> None:
    """Runs when the compiler traces a call of the attached model, hooks and all."""
    autograd: Any = torch._C._autograd
    is_training = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    if is_training and not autograd._top_saved_tensors_default_hooks(True):
        warnings.warn(
            "the attached model is called inside compiled code, where Ferry cannot manage it. "
            "Attach to the module that torch.compile returned, or make the call inside "
            "`with handle.step():`.",
            RuntimeWarning,
            stacklevel=1,
        )


# As torch.compiler.assume_constant_result marks it, but without loading the compiler.
warn_if_unmanaged._dynamo_marked_constant = True  # type: ignore[attr-defined]
