"""Runs the variants of the PyTorch benchmark on one workload, in turns."""

from __future__ import annotations

import argparse
import base64
import contextlib
import gc
import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from determinism import deterministic_kernels
from measurements import Measurement
from specs import Spec
from variants import Variant
from workloads import Workload

import ferry

_WARMUP_STEPS = 4
# Plans that recompute are made on another thread, and their replays are checked before use.
_AUTOMATIC_WARMUP_STEPS = 8
# Graphs may be cut again after those.
_COMPILED_WARMUP_STEPS = 12


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _are_equal(on_host: list[torch.Tensor | None], other: Iterator[torch.Tensor | None]) -> bool:
    return all(
        a is b if a is None or b is None else torch.equal(a.to(b.device), b)
        for a, b in zip(on_host, other, strict=True)
    )


def _count(variant: Variant, field: str) -> int:
    return int(variant.runtime.stats()["saved_tensors"][field]) if variant.runtime else 0


def _passes(variant: Variant, number: int) -> None:
    with variant.hooks():
        loss = variant.workload.loss(variant.length(number))
    loss.backward()  # type: ignore[no-untyped-call]


def _capture(variant: Variant) -> None:
    if variant.workload.device.type != "cuda":
        raise RuntimeError("+graph needs a GPU")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _passes(variant, 0)
    variant.graph = graph


def _idle_graph_bytes() -> int:
    """What the pools of other variants' graphs hold between their replays."""
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    return sum(s["total_size"] - s["allocated_size"] for s in segments if any(s["segment_pool_id"]))


class Comparison:
    """Measures groups of variants. Later groups are ranked against the rivals of earlier ones."""

    def __init__(self, name: str, workload: Workload, args: argparse.Namespace) -> None:
        self.name, self.workload, self.args = name, workload, args
        self.on_gpu = workload.device.type == "cuda"
        self.turns = args.rounds * workload.recipe.turns_per_round
        self.steps_per_turn: int = args.steps_per_turn or workload.recipe.steps_per_turn
        self.activation_bytes = workload.activation_bytes()
        self._rivals: dict[Spec, Measurement] = {}
        # On the host, where they count against no peak and no memory limit.
        self._references: dict[int | None, list[torch.Tensor | None]] = {}

    def run_group(self, specs: list[Spec]) -> list[Measurement]:
        """Measures variants, and their baselines, in turns."""
        results = {
            spec: Measurement(str(spec), spec.family)
            for spec in [*(spec.baseline for spec in specs), *specs]
        }
        made: dict[Spec, Variant] = {}

        def working() -> list[tuple[Variant, Measurement]]:
            return [(made[spec], r) for spec, r in results.items() if r.error is None]

        def start(spec: Spec) -> None:
            result, base = results[spec], results[spec.baseline]
            with result.noting_failure():
                made[spec] = self._make(spec, result, base)
                if spec == spec.baseline and "varying" in spec.options:
                    self._meet_lengths(made[spec])
                with made[spec].applied():
                    self._warm_up(made[spec], result)
                result.relate_memory(base, self.activation_bytes)

        gc.collect()
        own = list(results)
        for spec in own:
            start(spec)
        for number in range(self.turns):
            # A card at its power limit runs faster after a rest, so the order alternates.
            for variant, result in working()[:: -1 if number % 2 else 1]:
                with result.noting_failure(), variant.applied():
                    self._take_turn(variant, result, number)
        timed = working()
        for variant, result in timed:
            with result.noting_failure():
                result.relate_time(results[variant.spec.baseline])
                self._read_ferry(variant, result)
        self._rivals |= {s: results[s] for s in own if not s.is_ferry and s not in self._rivals}
        for variant, result in timed:
            rival = self._rival_of(variant.spec, result)
            if rival is not None and rival not in results:
                results[rival] = Measurement(str(rival), rival.family)
                start(rival)
            with result.noting_failure():
                if rival is not None and results[rival].error is None:
                    self._race(variant, made[rival], result)
                # Fused kernels round differently from eager ones.
                if self.args.check and not variant.spec.is_compiled:
                    self._check_gradients(variant, made[variant.spec.baseline], result)
                elif self.args.check and variant.runtime:
                    self._check_compiled_gradients(variant, variant.runtime, result)
        for spec, variant in made.items():
            with results[spec].noting_failure():
                if results[spec].stats is None:
                    # A variant that failed may have statistics that say why.
                    with contextlib.suppress(Exception):
                        self._read_ferry(variant, results[spec])
                variant.close()
        return [results[spec] for spec in own]

    def _rival_of(self, spec: Spec, result: Measurement) -> Spec | None:
        rivals = {s: r for s, r in self._rivals.items() if spec.is_ferry and s.is_rival_of(spec)}
        chosen = result.choose_rival(rivals.values())
        return next((s for s, r in rivals.items() if r is chosen), None)

    def _make(self, spec: Spec, result: Measurement, base: Measurement) -> Variant:
        if base.error:
            raise RuntimeError("the step without hooks failed")
        if spec.name == "attach" and spec.value == "fits":
            result.memory_limit = "auto"
        elif spec.name == "attach":
            result.target = self._target(spec)
            to_save = int(result.target * self.activation_bytes)
            if self.on_gpu:
                result.memory_limit = base.peak_allocated_bytes - to_save
            else:
                result.budget_bytes = self.activation_bytes - to_save
        elif spec.value and spec.name not in ("recompute", "selective", "compile"):
            result.budget_bytes = int(float(spec.value) * self.activation_bytes)
        config = dict(self.args.config)
        if self.args.traces:
            config["trace"] = {"path": str(self.args.traces / f"{self._file_stem(spec)}.json")}
        return Variant(spec, self.workload, config, result.budget_bytes, result.memory_limit)

    def _target(self, spec: Spec) -> float:
        if spec.value != "ckpt":
            return float(spec.value)
        if not self.on_gpu:
            with Variant(spec.checkpointing, self.workload, {}).applied():
                return 1 - self.workload.activation_bytes() / self.activation_bytes
        saved = self._rivals[spec.checkpointing].saved
        if saved is None:
            raise RuntimeError(f"{spec.checkpointing} failed, so what it saves is unknown")
        return saved

    def _file_stem(self, spec: Spec) -> str:
        return f"{self.name}_{spec}".replace("=", "_").replace("+", "_")

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _step(self, variant: Variant, number: int) -> tuple[float, float]:
        """Returns the milliseconds until the step had finished, and until it had been queued."""
        self.workload.model.zero_grad(set_to_none=False)
        self._synchronize()
        start = time.perf_counter()
        if variant.graph:
            variant.graph.replay()
        else:
            _passes(variant, number)
        queued = time.perf_counter()
        self._synchronize()
        return (time.perf_counter() - start) * 1e3, (queued - start) * 1e3

    def _meet_lengths(self, baseline: Variant) -> None:
        """Runs every length once. The first variant to meet one would pay to choose its kernels."""
        for number in range(1 + self.turns * self.steps_per_turn):
            self._step(baseline, number)

    def _warmup_steps(self, variant: Variant) -> int:
        if not variant.runtime and "varying" not in variant.spec.options:
            return 2
        automatic = _COMPILED_WARMUP_STEPS if variant.spec.is_compiled else _AUTOMATIC_WARMUP_STEPS
        usual = automatic if variant.spec.recomputes_automatically else _WARMUP_STEPS
        return self.args.warmup or usual

    def _warm_up(self, variant: Variant, result: Measurement) -> None:
        """Runs the first steps, and measures memory over the last of them."""
        steps = self._warmup_steps(variant)
        self._reset_peaks(variant)
        if self.on_gpu:
            torch._C._host_emptyCache()  # type: ignore[attr-defined]
        pinned_before, other_pools = self._pinned_by_pytorch(), 0
        for number in range(steps):
            if number == steps - 1:
                # Memory is that of the steady state: drop what the first steps left cached.
                result.peak_offloaded_bytes = _count(variant, "peak_host_bytes")
                if self.on_gpu:
                    result.warmup_peak_allocated_bytes = torch.cuda.max_memory_allocated()
                self._reset_peaks(variant)
                if "graph" in variant.spec.options:
                    other_pools = _idle_graph_bytes()
                    _capture(variant)
            # The varying lengths start again from the longest, which sets the peak.
            step = (number + 1) % steps if number else 0
            result.warmup_ms.append(self._step(variant, step)[0])
        if self.on_gpu:
            result.peak_allocated_bytes = torch.cuda.max_memory_allocated()
            result.peak_reserved_bytes = torch.cuda.max_memory_reserved() - other_pools
        result.pinned_bytes = self._pinned_by_pytorch() - pinned_before

    def _pinned_by_pytorch(self) -> int:
        stats = torch.cuda.host_memory_stats() if self.on_gpu else {}
        return int(stats.get("allocated_bytes.current", 0))

    def _reset_peaks(self, variant: Variant) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if variant.runtime:
            variant.runtime.reset_peaks()

    def _take_turn(self, variant: Variant, result: Measurement, turn: int) -> None:
        """Measures some steps, after one that gives the clocks and caches this variant's state."""
        if self.on_gpu:
            # A runtime with a memory limit must not take another variant's peak for its own.
            torch.cuda.reset_peak_memory_stats()
        recomputed = _count(variant, "recomputed_bytes")
        self._step(variant, 0)
        for number in range(self.steps_per_turn):
            step_ms, host_ms = self._step(variant, 1 + turn * self.steps_per_turn + number)
            result.step_ms.append(step_ms)
            result.host_ms.append(host_ms)
        result.timed_recomputed_bytes += _count(variant, "recomputed_bytes") - recomputed

    def _race(self, variant: Variant, rival: Variant, result: Measurement) -> None:
        """A host's speed drifts by more than the two differ, so they alternate step by step."""

        def step(runner: Variant, number: int) -> float:
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            with runner.applied():
                return self._step(runner, 1 + number % usual)[0]

        usual = self.turns * self.steps_per_turn
        pairs = [(step(variant, n), step(rival, n)) for n in range(1 + (self.args.pairs or usual))]
        result.relate_to_rival(str(rival.spec), pairs[1:])

    def _read_ferry(self, variant: Variant, result: Measurement) -> None:
        if variant.runtime is None:
            return
        result.stats = variant.runtime.stats()
        offloaded = result.stats["saved_tensors"]["peak_host_bytes"]
        result.peak_offloaded_bytes = max(result.peak_offloaded_bytes, offloaded)
        result.pinned_bytes = result.stats["pinned_pool"]["reserved_bytes"]
        with tempfile.TemporaryDirectory() as scratch:
            folder, stem = Path(self.args.profiles or scratch), self._file_stem(variant.spec)
            (folder / f"{stem}.stats.json").write_text(json.dumps(result.stats, indent=1))
            variant.runtime.write_profile(folder / f"{stem}.pb")
            result.profile = base64.b64encode((folder / f"{stem}.pb").read_bytes()).decode()

    def _gradients(self, variant: Variant) -> Iterator[torch.Tensor | None]:
        """Runs a step with deterministic kernels, and returns the bytes of its gradients."""
        with variant.applied(), deterministic_kernels():
            if variant.graph:
                variant.graph = None
                for _ in range(self._warmup_steps(variant)):
                    self._step(variant, 1)
                _capture(variant)
            self._step(variant, 1)
        return (None if p.grad is None else _as_bytes(p.grad) for p in self.workload.parameters)

    def _reference(self, baseline: Variant) -> list[torch.Tensor | None]:
        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(tensor, device="cpu", pin_memory=self.on_gpu).copy_(tensor)

        length = baseline.length(1)
        if length not in self._references:
            gradients = self._gradients(baseline)
            self._references[length] = [None if g is None else on_host(g) for g in gradients]
        return self._references[length]

    def _check_gradients(self, variant: Variant, baseline: Variant, result: Measurement) -> None:
        """Compares gradients with the baseline's, bit for bit.

        Deterministic kernels may be other operations, for which Ferry has no plan yet. So if the
        measured steps recomputed, steps are compared until one of these has recomputed too.
        """
        reference = self._reference(baseline)
        recomputed = _count(variant, "recomputed_bytes")
        for _ in range(self._warmup_steps(variant)):
            result.gradients_equal = _are_equal(reference, self._gradients(variant))
            result.checked_recomputed_bytes = _count(variant, "recomputed_bytes") - recomputed
            covered = result.checked_recomputed_bytes or not result.timed_recomputed_bytes
            if covered or not result.gradients_equal:
                return

    def _check_compiled_gradients(
        self, variant: Variant, runtime: ferry.Runtime, result: Measurement
    ) -> None:
        """Compares gradients with those of the same graphs when nothing moves."""
        recomputed = _count(variant, "recomputed_bytes")
        for _ in range(self._warmup_steps(variant)):
            gradients = self._gradients(variant)
        result.checked_recomputed_bytes = _count(variant, "recomputed_bytes") - recomputed
        moved = [None if g is None else g.to("cpu", copy=True) for g in gradients]
        with runtime.scope("reference", "exclude"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a step went over")
            unmoved = self._gradients(variant)
        result.gradients_equal = _are_equal(moved, unmoved)
