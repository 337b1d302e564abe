"""Makes PyTorch's kernels repeatable, for the benchmarks' comparisons of bits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch


def prepare_cublas() -> None:
    """Deterministic cuBLAS needs this before its first use. It is the default size on Hopper."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
