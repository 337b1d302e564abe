"""Uploads batches through pinned memory."""

from ferry._staging.staging import Field

# Pickles written by release 0.1 look for this name here.
__all__ = ["Field"]
