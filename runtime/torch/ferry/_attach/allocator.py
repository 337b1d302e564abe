"""What PyTorch's allocator needs for a step to come close to a full card."""

from __future__ import annotations

import os

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# The allocator maps whole pages, and small tensors have pages of their own.
_SPARE_BYTES = 64 << 20


def avoid_fragmentation() -> bool:
    """Turns on expandable segments, unless the user has decided on them or on another back end.

    Otherwise long-lived tensors come to lie in the freed blocks of large ones, such as logits, and
    a step whose length changes runs out of memory with gigabytes unused. Returns whether they are
    on.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return False
    snapshot = torch.cuda.memory._snapshot()
    given = [
        snapshot["allocator_settings"].get("PYTORCH_CUDA_ALLOC_CONF"),
        *map(os.getenv, _VARIABLES),
    ]
    settings = next(filter(None, given), "")
    if "expandable_segments" in settings:
        return bool(snapshot["allocator_settings"]["expandable_segments"])
    settings = ",".join(filter(None, [settings, "expandable_segments:True"]))
    torch._C._accelerator_setAllocatorSettings(settings)
    return True


class Cache:
    """Grows the allocator's cache to the cap of `set_per_process_memory_fraction`.

    The allocator extends a free block only if the whole new tensor would fit beside all that it
    has reserved. So near the cap it empties its cache for each tensor that is a little too large,
    and never comes to use the last gigabytes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._retries: int | None = None

    def fill_after_retries(self, retries: int, limit: int) -> None:
        """For a moment it allocates up to `limit` in all."""
        if retries == self._retries or torch.cuda.is_current_stream_capturing():
            return
        device, before, self._retries = self._device, self._retries, retries
        share = torch.cuda.get_per_process_memory_fraction(device)
        if before is None or share >= 1:
            return
        free, total = torch.cuda.mem_get_info(device)
        # Other processes and libraries need some of the card too.
        goal = min(int(share * total), torch.cuda.memory_reserved(device) + free // 2)
        # Only a tensor that finds no free block makes it grow.
        held = []
        while (size := goal - torch.cuda.memory_reserved(device) - _SPARE_BYTES) > 4 * _SPARE_BYTES:
            if torch.cuda.memory_allocated(device) + size >= limit:
                break
            held.append(torch.empty(size, dtype=torch.uint8, device=device))
