"""Drop-in replacements for the Python originals. See docs/compat.md.

Each original's names are here, and in the submodule of its name.
"""

from ferry.compat._runtimes import runtime
from ferry.compat.future_tensors import DelayedDeviceHostHandler, FutureTensors
from ferry.compat.memory_buffer import MemoryBuffer, RingMemBuffer, allocate_mem_buff, get_mem_buff
from ferry.compat.pinned_staging import PINNED_BATCH_SLOTS, PinnedBatchStaging, PinnedSlot
from ferry.compat.saved_tensors import AsyncSavedTensors, BudgetedSavedTensors, storage_key
from ferry.compat.tensor_ops import (
    free_module_storage,
    move_module_to,
    pin_module,
    record_module_stream,
    replace_buffer,
    replace_param,
    zero_buffer,
    zero_param,
)

__all__ = [
    "PINNED_BATCH_SLOTS",
    "AsyncSavedTensors",
    "BudgetedSavedTensors",
    "DelayedDeviceHostHandler",
    "FutureTensors",
    "MemoryBuffer",
    "PinnedBatchStaging",
    "PinnedSlot",
    "RingMemBuffer",
    "allocate_mem_buff",
    "free_module_storage",
    "get_mem_buff",
    "move_module_to",
    "pin_module",
    "record_module_stream",
    "replace_buffer",
    "replace_param",
    "runtime",
    "storage_key",
    "zero_buffer",
    "zero_param",
]
