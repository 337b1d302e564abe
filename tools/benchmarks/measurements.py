"""The figures of one row of the PyTorch benchmark, and how they relate to other rows."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

# Checkpointing saves memory a layer at a time, so a rival that falls this far short still counts.
RIVAL_SHORTFALL = 0.03


def _ratio(pairs: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """The median ratio of times that were taken side by side, and its standard error."""
    ratios = [own / its for own, its in pairs]
    spread = statistics.stdev(ratios) if len(ratios) > 1 else 0
    return statistics.median(ratios), 1.25 * spread / len(ratios) ** 0.5


@dataclasses.dataclass
class Measurement:
    """One variant's figures, as they go into the JSON."""

    variant: str
    family: str
    budget_bytes: int | None = None
    memory_limit: int | str | None = None
    # The share of the activations that the memory limit was chosen to save.
    target: float | None = None
    step_ms: list[float] = dataclasses.field(default_factory=list)
    warmup_ms: list[float] = dataclasses.field(default_factory=list)
    # How long the host took to queue each measured step.
    host_ms: list[float] = dataclasses.field(default_factory=list)
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    # The peak of the steps before that one, among them the first, which has no plan.
    warmup_peak_allocated_bytes: int = 0
    pinned_bytes: int = 0
    # Ferry's own count, over every step: the first has no plan, and may move more.
    peak_offloaded_bytes: int = 0
    time: float | None = None
    # The standard error of that median, were the noise Gaussian.
    time_error: float = 0.0
    saved: float | None = None
    saved_reserved: float | None = None
    # The fastest rival that saves as much, and this variant's time over that rival's.
    rival: str | None = None
    time_over_rival: float | None = None
    rival_error: float = 0.0
    rival_pairs_ms: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    gradients_equal: bool | None = None
    # What Ferry recomputed in the measured steps, and in those whose gradients were compared.
    timed_recomputed_bytes: int = 0
    checked_recomputed_bytes: int = 0
    stats: Any = None
    # A ferry.RuntimeProfile, in base64.
    profile: str | None = None
    error: str | None = None

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """One variant's failure, out of memory say, does not cost the others' figures."""
        try:
            yield
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            traceback.print_exc(limit=-3)

    def relate_time(self, base: Measurement) -> None:
        self.time, self.time_error = _ratio(zip(self.step_ms, base.step_ms, strict=True))

    def relate_memory(self, base: Measurement, activation_bytes: int) -> None:
        if base.peak_allocated_bytes:
            allocated = base.peak_allocated_bytes - self.peak_allocated_bytes
            reserved = base.peak_reserved_bytes - self.peak_reserved_bytes
            self.saved = allocated / activation_bytes
            self.saved_reserved = reserved / activation_bytes

    def choose_rival(self, rivals: Iterable[Measurement]) -> Measurement | None:
        """The one to beat. Saving more than the target does not earn a slower one."""
        if self.saved is None:
            return None
        share = self.saved if self.target is None else min(self.saved, self.target)
        candidates = [
            rival
            for rival in rivals
            if rival.time and rival.saved is not None and rival.saved >= share - RIVAL_SHORTFALL
        ]
        return min(candidates, key=lambda rival: rival.time or 0, default=None)

    def relate_to_rival(self, rival: str, pairs: list[tuple[float, float]]) -> None:
        self.rival, self.rival_pairs_ms = rival, pairs
        self.time_over_rival, self.rival_error = _ratio(pairs)

    def describe(self) -> str:
        parts = [f"  {self.variant:32s}"]
        if self.time is not None:
            parts.append(
                f"{self.time:5.3f}x +-{self.time_error:5.3f} "
                f"{statistics.median(self.step_ms):7.1f} ms "
                f"(host {statistics.median(self.host_ms):5.1f}, first {self.warmup_ms[0]:5.0f})"
            )
            parts += self._describe_memory()
        if self.time_over_rival is not None:
            parts.append(f"{self.time_over_rival:5.3f}x +-{self.rival_error:5.3f} of {self.rival}")
        if self.gradients_equal is not None:
            parts.append("equal" if self.gradients_equal else "GRADIENTS DIFFER")
            if self.timed_recomputed_bytes and not self.checked_recomputed_bytes:
                parts.append("(but the compared steps recomputed nothing)")
        if self.error:
            parts.append(self.error[:400])
        return "  ".join(parts)

    def _describe_memory(self) -> Iterator[str]:
        if self.saved is not None:
            yield f"saved {self.saved:6.1%} (reserved {self.saved_reserved:6.1%})"
            yield f"peak {self.peak_allocated_bytes / 1e9:5.2f} GB"
        if isinstance(self.memory_limit, int):
            early = self.warmup_peak_allocated_bytes
            yield f"(limit {self.memory_limit / 1e9:5.2f}, warm-up {early / 1e9:5.2f})"
        pinned = f"pinned {self.pinned_bytes / 1e9:5.2f} GB"
        if self.peak_offloaded_bytes:
            pinned += f" for {self.peak_offloaded_bytes / 1e9:5.2f} offloaded"
        yield pinned
