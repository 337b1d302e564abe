"""What `optimizer.state` is while it is offloaded."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from ferry._optimizer.parts import State, is_large


class GuardedState(MutableMapping[torch.Tensor, dict[str, Any]]):
    """Acts as the usual `defaultdict`, but makes the values current before it touches one."""

    def __init__(
        self, state: State, shown: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._state, self._shown = state, shown

    def __getitem__(self, param: torch.Tensor) -> dict[str, Any]:
        with self._shown():
            return self._state.setdefault(param, {})

    def get(self, param: torch.Tensor, default: Any = None) -> Any:
        return self[param] if param in self._state else default

    def pop(self, param: torch.Tensor, *default: Any) -> Any:
        with self._shown():
            return self._state.pop(param, *default)

    def setdefault(self, param: torch.Tensor, default: Any = None) -> Any:
        with self._shown():
            return self._state.setdefault(param, default)

    def __setitem__(self, param: torch.Tensor, entry: dict[str, Any]) -> None:
        with self._shown():
            self._state[param] = entry

    def __delitem__(self, param: torch.Tensor) -> None:
        self.pop(param)

    def __contains__(self, param: object) -> bool:
        return param in self._state

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> State:
        return collections.defaultdict(dict, self)

    def detach(self) -> None:
        """Keeps the values as they are now, and no longer follows the optimizer."""
        self._state = {param: dict(entry) for param, entry in self._state.items()}
        self._shown = contextlib.nullcontext

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        """The copy belongs to an ordinary optimizer, so its tensors are beside their parameters."""
        copied = copy.deepcopy(self.copy(), memo)
        for param, entry in copied.items():
            entry.update(
                {k: value.to(param.device) for k, value in entry.items() if is_large(value)}
            )
        return copied

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()
