"""Drop-in replacements for the Python originals. See docs/compat.md.

Each original's names are here, and in the submodule of its name.
"""

from ferry.compat._runtimes import runtime
from ferry.compat.future_tensors import DelayedDeviceHostHandler, FutureTensors
from ferry.compat.pinned_staging import PINNED_BATCH_SLOTS, PinnedBatchStaging, PinnedSlot
from ferry.compat.saved_tensors import AsyncSavedTensors, BudgetedSavedTensors, storage_key

__all__ = [
    "PINNED_BATCH_SLOTS",
    "AsyncSavedTensors",
    "BudgetedSavedTensors",
    "DelayedDeviceHostHandler",
    "FutureTensors",
    "PinnedBatchStaging",
    "PinnedSlot",
    "runtime",
    "storage_key",
]
