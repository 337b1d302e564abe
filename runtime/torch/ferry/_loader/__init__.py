"""Reads token files and cuts them into batches."""

import sys

from ferry._loader import token_source
from ferry._loader.token_loader import BatchSize, TokenBatch

# Pickles written by release 0.1 look for these names here.
__all__ = ["BatchSize", "TokenBatch"]
# They look for TokenShard in this module.
sys.modules["ferry._tokens"] = token_source
