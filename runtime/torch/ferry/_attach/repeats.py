"""Recognises a compiled pass that repeats earlier ones in which nothing had to move."""

from __future__ import annotations

import dataclasses
import threading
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


@dataclasses.dataclass
class _Trail:
    """The memory in use when a pass began, and what it had added at each place that it passed."""

    start: int
    marks: list[tuple[object, int]] = dataclasses.field(default_factory=list)
    passes: int = 1

    def has_mark(self, index: int, place: object, added: int) -> bool:
        return (
            index < len(self.marks)
            and self.marks[index][0] == place
            and abs(self.marks[index][1] - added) <= _SLACK_BYTES
        )

    def is_like(self, other: _Trail) -> bool:
        return len(self.marks) == len(other.marks) and all(
            self.has_mark(index, *mark) for index, mark in enumerate(other.marks)
        )


class _Pass(threading.local):
    trail: _Trail | None = None
    followed: _Trail | None = None


class Repeats:
    """Two passes must agree before they count, since memory may depend on the data."""

    def __init__(self) -> None:
        self._pass = _Pass()
        self._known: _Trail | None = None
        self._latest: _Trail | None = None
        self._troubles: object = None

    @property
    def is_open(self) -> bool:
        return self._pass.trail is not None

    def update(self, stats: dict[str, Any]) -> None:
        """Judges the passes since the last call by the statistics of the saved tensors."""
        counts = ("offloaded_bytes", "codec_input_bytes", "recomputed_bytes", "steps_over_limit")
        troubles = [stats[count] for count in counts]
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

    def reach(self, place: object, in_use: int) -> bool:
        trail, followed = self._pass.trail, self._pass.followed
        if trail is None:
            return False
        index, added = len(trail.marks), in_use - trail.start
        trail.marks.append((place, added))
        if followed is not None and not followed.has_mark(index, place, added):
            self._pass.followed = None
            # Other inputs show at once. A later surprise leaves tensors that cannot move.
            if index > 0:
                self._known = None
        return self._pass.followed is not None

    def end(self, in_use: int) -> None:
        is_repeat = self.reach(None, in_use)
        trail, latest, self._pass.trail = self._pass.trail, self._latest, None
        if trail is None or is_repeat:
            return
        if latest is not None and latest.is_like(trail):
            latest.start, latest.passes = max(latest.start, trail.start), latest.passes + 1
        else:
            self._latest = trail
