"""Batches that are written straight into pinned memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch

from ferry import _C
from ferry.errors import InvalidArgumentError


def require_field(name: str, fields: Collection[str]) -> None:
    if name not in fields:
        raise InvalidArgumentError(
            f'there is no field "{name}"; the fields are {", ".join(fields)}'
        )


def mark_overwritten(into: Mapping[str, torch.Tensor] | None) -> None:
    """Makes autograd notice if it has saved one of an upload's fixed destinations."""
    if into:
        torch.autograd.graph.increment_version(list(into.values()))


class Slot:
    """What `Staging.acquire` lends. Dropping it, or leaving its `with` block, gives it back."""

    def __init__(self, native: _C.Slot, dtypes: Mapping[str, torch.dtype]) -> None:
        self._native = native
        self._dtypes = dtypes
        self._filled: set[str] = set()

    def __enter__(self) -> Slot:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.release()

    def resize(self, field: str, shape: int | Sequence[int]) -> torch.Tensor:
        """Gives a field its shape for this batch, and returns the pinned tensor to write it to.

        Write it before `submit`, and only read it afterwards; it stays valid while it is held.
        Calling this again keeps what was written, so a field can be cut to length last.
        """
        require_field(field, self._dtypes)
        extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self._native.resize(field, self._dtypes[field], extents)
        self._filled.add(field)
        return self._by_name(self._native.host())[field]

    def submit(self, into: Mapping[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
        """Uploads the fields that were given a shape, as `Staging.upload` does. Does not block."""
        tensors = self._native.submit(None if into is None else dict(into))
        mark_overwritten(into)
        return self._by_name(tensors)

    def _by_name(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        named = zip(self._dtypes, tensors, strict=True)
        return {name: tensor for name, tensor in named if name in self._filled}
