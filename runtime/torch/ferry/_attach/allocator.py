"""The one setting of PyTorch's allocator that a step needs to come close to a full card."""

from __future__ import annotations

import os

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def avoid_fragmentation() -> None:
    """Turns on expandable segments, unless the user has configured the allocator.

    Otherwise long-lived tensors come to lie in the freed blocks of large ones, such as logits, and
    a step whose length changes runs out of memory with gigabytes unused.
    """
    if any(os.environ.get(name) for name in _VARIABLES):
        return
    settings = torch.cuda.memory._snapshot()["allocator_settings"]  # type: ignore[no-untyped-call]
    if not settings.get("PYTORCH_CUDA_ALLOC_CONF"):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
