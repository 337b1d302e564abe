"""Batches to the device, through a ring of pinned slots."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ferry import _C
from ferry._staging.slots import Slot, mark_overwritten, require_field
from ferry.errors import InvalidArgumentError


class Field(NamedTuple):
    """One field of a batch. Each batch gives it any shape of up to `max_elements`."""

    name: str
    dtype: torch.dtype
    max_elements: int


class Staging:
    """What `Runtime.staging` returns. Thread-safe."""

    def __init__(self, runtime: _C.Runtime, fields: Iterable[Field], slots: int | None) -> None:
        if slots is not None and slots < 1:
            raise InvalidArgumentError(f"slots is {slots}, and must be 1 or more")
        specs = [Field(*field) for field in fields]
        for name, _, size in specs:
            if size < 0:
                raise InvalidArgumentError(f'field "{name}" has a max_elements of {size}')
        self._native = _C.Staging(runtime, list(specs), slots or 0)
        self._fields = tuple(Field(*field) for field in self._native.fields())
        self._names = dict.fromkeys(field.name for field in self._fields)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self._fields

    def acquire(self) -> Slot:
        """Lends the next slot, to be filled in place. Blocks while its last upload is in flight."""
        return Slot(_C.Slot(self._native), {field.name: field.dtype for field in self._fields})

    def upload(
        self,
        batch: Mapping[str, torch.Tensor],
        into: Mapping[str, torch.Tensor] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Returns device copies of some or all fields, for work on the current stream.

        The CPU tensors may be overwritten as soon as it returns. It blocks only when the host is a
        whole ring ahead, and fails under graph capture.

        Args:
            batch: CPU tensors by field.
            into: Fixed addresses by field, such as a CUDA graph's inputs. They are overwritten
                after the work already queued. Other fields land in fresh memory.
        """
        for name in batch:
            require_field(name, self._names)
        tensors = self._native.upload(
            tuple(map(batch.get, self._names)), None if into is None else dict(into)
        )
        mark_overwritten(into)
        uploaded = zip(self._names, tensors, strict=True)
        return {name: tensor for name, tensor in uploaded if name in batch}
