"""Replaces pinned_staging.py."""

from __future__ import annotations

import dataclasses
import functools

import torch

from ferry._staging.staging import Field
from ferry.compat._runtimes import runtime
from ferry.errors import InvalidArgumentError

__all__ = ["PINNED_BATCH_SLOTS", "PinnedBatchStaging", "PinnedSlot"]

PINNED_BATCH_SLOTS = 16


class _SlotOverflowError(InvalidArgumentError, AssertionError):
    """The original asserts that a batch fits, and programs may catch that."""


@dataclasses.dataclass(slots=True)
class PinnedSlot:
    inputs: torch.Tensor
    targets: torch.Tensor
    cum_seqlens: torch.Tensor
    ngram_ids: torch.Tensor
    uploaded: torch.cuda.Event


class PinnedBatchStaging:
    """Uploads batches of four fields through a ring of pinned slots."""

    def __init__(self, max_tokens: int, max_cu_seqlens_rows: int, device: torch.device) -> None:
        self.device = device
        self.next_slot = 0
        self._runtime = runtime(device)
        self._slot_count = PINNED_BATCH_SLOTS
        self._staging = self._runtime.staging(
            [
                Field("inputs", torch.int32, max_tokens),
                Field("targets", torch.int64, max_tokens),
                Field("cum_seqlens", torch.int32, max_cu_seqlens_rows),
                Field("ngram_ids", torch.int32, 2 * max_tokens),
            ],
            self._slot_count,
        )
        self._upload = self._staging._native.upload

    @functools.cached_property
    def slots(self) -> list[PinnedSlot]:
        """Pinned tensors of the ring's sizes, made on first use. Uploads do not use them."""
        on_gpu = self._runtime.device.type == "cuda"
        event = torch.cuda.Event if on_gpu else torch.cpu.Event

        def make_slot() -> PinnedSlot:
            inputs, targets, cum_seqlens, ngram_ids = (
                torch.empty(size, dtype=dtype, device="cpu", pin_memory=on_gpu)
                for _, dtype, size in self._staging.fields
            )
            return PinnedSlot(inputs, targets, cum_seqlens, ngram_ids, event())  # type: ignore

        return [make_slot() for _ in range(self._slot_count)]

    def upload(
        self,
        inputs: torch.Tensor,
        targets: torch.Tensor,
        cum_seqlens: torch.Tensor,
        ngram_ids: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        """Returns device copies, for work on the current stream."""
        try:
            tensors = self._upload((inputs, targets, cum_seqlens, ngram_ids), None)
        except InvalidArgumentError as error:
            raise _SlotOverflowError(*error.args) from None
        self.next_slot = (self.next_slot + 1) % self._slot_count
        return tensors
