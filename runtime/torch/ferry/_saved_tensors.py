"""The context that puts autograd's saved tensors under a policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, get_args

import torch

from ferry import _C
from ferry.errors import InvalidArgumentError

# In the order of FerryPlacement.
Placement: TypeAlias = Literal["auto", "keep", "offload", "exclude"]
_PLACEMENTS = get_args(Placement)


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """What `Runtime.saved_tensors` returns. It may be entered any number of times.

    Backward may run inside it or after it.
    """

    def __init__(self, policy: _C.Policy, resident: Iterable[torch.Tensor]) -> None:
        self._saver = _C.Saver(policy, list(resident))
        super().__init__(self._saver.pack_hook(), _C.unpack_hook)

    def __enter__(self) -> SavedTensors:  # type: ignore[override]
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._saver.finish()


@contextlib.contextmanager
def scope(policy: _C.Policy, tag: str, placement: Placement) -> Iterator[None]:
    if placement not in _PLACEMENTS:
        raise InvalidArgumentError(f"the placement {placement!r} is not one of {_PLACEMENTS}")
    native = _C.Scope(policy, tag, _PLACEMENTS.index(placement))
    try:
        yield
    finally:
        native.close()
