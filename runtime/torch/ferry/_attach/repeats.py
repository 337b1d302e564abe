"""Recognises a compiled pass that repeats earlier ones in which nothing had to move."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch

# What a program keeps from step to step, such as its losses, may grow by this much.
_SLACK_BYTES = 1 << 20


def shapes(value: Any) -> object:
    """Equal for two inputs only if they call for the same tensors."""
    if isinstance(value, torch.Tensor):
        return object() if value.is_nested else (value.shape, value.dtype, value.requires_grad)
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, tuple | list):
        return tuple(map(shapes, value))
    if isinstance(value, float):
        return float
    return value if isinstance(value, int | str | None) else object()


def moved_bytes(stats: dict[str, Any]) -> int:
    """All that has been offloaded, compressed or recomputed, by the saved tensors' statistics."""
    return int(stats["offloaded_bytes"] + stats["codec_input_bytes"] + stats["recomputed_bytes"])


def _agree(mark: tuple[object, int], other: tuple[object, int]) -> bool:
    return mark[0] == other[0] and abs(mark[1] - other[1]) <= _SLACK_BYTES


@dataclasses.dataclass
class _Trail:
    """The memory in use when a pass began, and what it had added at each place that it passed."""

    start: int
    marks: list[tuple[object, int]] = dataclasses.field(default_factory=list)
    passes: int = 1

    def is_like(self, other: _Trail) -> bool:
        return len(self.marks) == len(other.marks) and all(map(_agree, self.marks, other.marks))


class _Pass(threading.local):
    trail: _Trail | None = None
    followed: _Trail | None = None


class Repeats:
    """Two passes must agree before they count, since memory may depend on the data."""

    def __init__(self, in_use: Callable[[], int]) -> None:
        self._in_use, self._pass = in_use, _Pass()
        self._known: _Trail | None = None
        self._latest: _Trail | None = None
        self._troubles: object = None

    @property
    def is_open(self) -> bool:
        return self._pass.trail is not None

    def update(self, stats: dict[str, Any]) -> None:
        """Judges the passes since the last call by the statistics of the saved tensors."""
        troubles = moved_bytes(stats), stats["steps_over_limit"]
        latest, self._latest = self._latest, None
        is_measured = stats["step_need_bytes"] > 0 and stats["device_budget"] == "unlimited"
        if troubles != self._troubles or stats["live_bytes"] or not is_measured:
            self._known = None
        elif latest is not None and latest.passes > 1:
            self._known = latest
        self._troubles = troubles

    def begin(self, in_use: int) -> bool:
        """This and `reach` return whether the pass is a repeat so far."""
        known = self._known
        follows = known is not None and in_use <= known.start + _SLACK_BYTES
        self._pass.trail, self._pass.followed = _Trail(in_use), known if follows else None
        return follows

    def reach(self, place: object) -> bool:
        trail, followed = self._pass.trail, self._pass.followed
        if trail is None:
            return False
        index, added = len(trail.marks), self._in_use() - trail.start
        trail.marks.append((place, added))
        if followed is None:
            return False
        # Its last place is None, so a pass differs before it can run past the end.
        if _agree(trail.marks[index], followed.marks[index]):
            return True
        self._pass.followed = None
        # Other inputs show at once. A later surprise leaves tensors that cannot move.
        if index > 0:
            self._known = None
        return False

    def end(self) -> None:
        is_repeat = self.reach(None)
        trail, latest, self._pass.trail = self._pass.trail, self._latest, None
        if trail is None or is_repeat:
            return
        if latest is not None and latest.is_like(trail):
            latest.start, latest.passes = max(latest.start, trail.start), latest.passes + 1
        else:
            self._latest = trail
