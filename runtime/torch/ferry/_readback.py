"""Values to the host, without draining the device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ferry import _C
from ferry.errors import InvalidArgumentError

# A dict's tensors are read back, and its other values are passed through.
Values: TypeAlias = torch.Tensor | dict[Any, Any]


class Result(NamedTuple):
    """One step's values, in the form they were staged in, with their tensors in pinned memory."""

    tag: int
    values: Any


class Future:
    """What `Runtime.to_host` returns. It may be dropped unread."""

    def __init__(self, runtime: _C.Runtime, values: Values) -> None:
        self._native = _C.Future(runtime, values)

    def is_ready(self) -> bool:
        """Whether `wait` would return at once."""
        return self._native.is_ready()

    def wait(self, timeout: float | None = None) -> Any:
        """Blocks, for at most `timeout` seconds, and returns the values. It succeeds once."""
        return self._native.wait(timeout)


class Readback:
    """What `Runtime.readback` returns. Results come once each, in the order they were staged.

    Call `flush` at the end of training: what is pending is dropped with the handler.
    """

    def __init__(self, runtime: _C.Runtime, lag: int | None) -> None:
        if lag is not None and lag < 0:
            raise InvalidArgumentError(f"lag is {lag}, and must be 0 or more")
        self._native = _C.Readback(runtime, -1 if lag is None else lag)
        # Results that a call took before it failed. The next call returns them.
        self._taken: list[Result] = []

    @property
    def lag(self) -> int:
        return self._native.lag()

    def step(self, values: Values | None, tag: int | None = None) -> list[Result]:
        """Ends a step: stages `values`, and returns what was staged `lag` steps ago.

        It blocks only if that has not arrived. The tag defaults to the number of earlier steps.
        Fails under graph capture.
        """
        if self.lag > 0:
            self._collect(self._native.take_due)
        self._native.stage(values, None if tag is None else operator.index(tag))
        if self.lag == 0:
            self._collect(self._native.take_due)
        return self._hand_over()

    def poll(self) -> Result | None:
        """The oldest result, due or not, if it has arrived. Never blocks."""
        return self._taken.pop(0) if self._taken else _to_result(self._native.poll())

    def wait(self, timeout: float | None = None) -> Result | None:
        """The oldest result, due or not, blocking for at most `timeout` seconds."""
        return self._taken.pop(0) if self._taken else _to_result(self._native.wait(timeout))

    def flush(self) -> list[Result]:
        """Blocks, and returns all that is pending."""
        self._collect(lambda: self._native.wait(None))
        return self._hand_over()

    def _collect(self, take: Callable[[], tuple[int, Any] | None]) -> None:
        while result := take():
            self._taken.append(Result(*result))

    def _hand_over(self) -> list[Result]:
        taken, self._taken = self._taken, []
        return taken


def _to_result(result: tuple[int, Any] | None) -> Result | None:
    return None if result is None else Result(*result)
