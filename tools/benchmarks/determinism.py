"""Makes PyTorch's kernels repeatable, for the benchmarks' comparisons of bits.

CUBLAS_WORKSPACE_CONFIG stays unset. PyTorch does not need it, and would compile a regular
expression for it in every matrix product, which makes short steps bound by the CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
