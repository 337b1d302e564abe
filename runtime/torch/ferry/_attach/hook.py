"""The form of all hooks that `attach` puts on modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ferry._attach import graphs
from ferry._compile import scope as compile_scope


def _ignore(*_: Any) -> None:
    pass


def _inert_hook() -> Callable[..., None]:
    return _ignore


class Hook:
    """A module hook that does nothing in a copy of the model, or inside a compiled graph."""

    def __init__(
        self, function: Callable[..., None], *bound: Any, opens_pass: bool = False
    ) -> None:
        self._function, self._bound, self._opens_pass = function, bound, opens_pass

    @compile_scope.run_uncompiled
    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*self._bound, *arguments)
        elif self._opens_pass:
            graphs.warn_if_unmanaged()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert_hook, ()
