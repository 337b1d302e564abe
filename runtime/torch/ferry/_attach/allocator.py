"""The one setting of PyTorch's allocator that a step needs to come close to a full card."""

from __future__ import annotations

import os

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def avoid_fragmentation() -> None:
    """Turns on expandable segments, unless the user has decided on them or on another back end.

    Otherwise long-lived tensors come to lie in the freed blocks of large ones, such as logits, and
    a step whose length changes runs out of memory with gigabytes unused.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return
    snapshot = torch.cuda.memory._snapshot()
    given = [
        snapshot["allocator_settings"].get("PYTORCH_CUDA_ALLOC_CONF"),
        *map(os.getenv, _VARIABLES),
    ]
    settings = next(filter(None, given), "")
    if "expandable_segments" not in settings:
        settings = ",".join(filter(None, [settings, "expandable_segments:True"]))
        torch._C._accelerator_setAllocatorSettings(settings)
