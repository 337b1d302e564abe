"""Measures step time against memory saved, for Ferry and its peers, in one process.

"Saved" is the fall in peak allocated device memory, as a share of the distinct activations.
"Time" is the step's time over that with no hooks. The variants take turns, round after round.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import dataclasses
import gc
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import variants
from variants import Spec, Variant
from workloads import RECIPES, Workload

DEFAULT_VARIANTS = [
    "ferry",
    "ferry=0.75,0.5,0.12",
    "ferry=0.65,0.47,0.12+lossless",
    "ferry=0.4,0.2+lossless+marks",
    "recompute=2,4,all",
    "selective=1,2",
    "save_on_cpu",
]
_BASELINE = Spec("none")


@dataclasses.dataclass
class Measurement:
    """One variant's figures, as they go into the JSON."""

    variant: str
    family: str
    budget_bytes: int | None = None
    step_ms: list[float] = dataclasses.field(default_factory=list)
    warmup_ms: list[float] = dataclasses.field(default_factory=list)
    # How long the host took to queue each measured step.
    host_ms: list[float] = dataclasses.field(default_factory=list)
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    pinned_bytes: int = 0
    # Ferry's own count, over every step: the first has no plan, and may move more.
    peak_offloaded_bytes: int = 0
    time: float | None = None
    # The standard error of that median, were the noise Gaussian.
    time_error: float = 0.0
    saved: float | None = None
    saved_reserved: float | None = None
    gradients_equal: bool | None = None
    stats: Any = None
    # A ferry.RuntimeProfile, in base64.
    profile: str | None = None
    error: str | None = None


@contextlib.contextmanager
def noting_failure(result: Measurement) -> Iterator[None]:
    """One variant's failure, out of memory say, does not cost the others' figures."""
    try:
        yield
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Comparison:
    """Runs variants on one workload."""

    def __init__(self, workload: Workload, args: argparse.Namespace) -> None:
        self.workload, self.args = workload, args
        self.on_gpu = workload.device.type == "cuda"
        self.turns = args.rounds * RECIPES[workload.name].turns_per_round
        self.activation_bytes = sum(t.untyped_storage().nbytes() for t in workload.activations())
        self._references: dict[int | None, list[torch.Tensor | None]] = {}

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def step(self, variant: Variant, number: int) -> tuple[float, float]:
        """Returns the milliseconds until the step had finished, and until it had been queued."""
        self.workload.model.zero_grad(set_to_none=False)
        self.synchronize()
        start = time.perf_counter()
        with variant.hooks():
            loss = self.workload.loss(variant.length(number))
        loss.backward()  # type: ignore[no-untyped-call]
        queued = time.perf_counter()
        self.synchronize()
        return (time.perf_counter() - start) * 1e3, (queued - start) * 1e3

    def warm_up(self, variant: Variant, result: Measurement) -> None:
        """Runs the first steps, and measures memory over the last of them."""
        warmup = self.args.warmup if variant.runtime or "varying" in variant.spec.options else 2
        self.release_caches()
        for number in range(warmup):
            if number == warmup - 1:
                # Memory is that of the steady state: drop what the first steps left cached.
                self.note_offloaded(variant, result)
                self.reset_peaks(variant)
            # The varying lengths start again from the longest, which sets the peak.
            step = (number + 1) % warmup if number else 0
            result.warmup_ms.append(self.step(variant, step)[0])
        if self.on_gpu:
            result.peak_allocated_bytes = torch.cuda.max_memory_allocated()
            result.peak_reserved_bytes = torch.cuda.max_memory_reserved()
            result.pinned_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    def take_turn(self, variant: Variant, result: Measurement, turn: int) -> None:
        """Measures some steps, after one that gives the clocks and caches this variant's state."""
        count = RECIPES[self.workload.name].steps_per_turn
        self.step(variant, 0)
        for number in range(1 + turn * count, 1 + (turn + 1) * count):
            step_ms, host_ms = self.step(variant, number)
            result.step_ms.append(step_ms)
            result.host_ms.append(host_ms)

    def meet_lengths(self, baseline: Variant) -> None:
        """Runs every length once. The first variant to meet one would pay to choose its kernels."""
        for number in range(1 + self.turns * RECIPES[self.workload.name].steps_per_turn):
            self.step(baseline, number)

    def note_offloaded(self, variant: Variant, result: Measurement) -> None:
        if variant.runtime:
            peak = variant.runtime.stats()["saved_tensors"]["peak_host_bytes"]
            result.peak_offloaded_bytes = max(result.peak_offloaded_bytes, peak)

    def reset_peaks(self, variant: Variant) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if variant.runtime:
            variant.runtime.reset_peaks()

    def release_caches(self) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()  # type: ignore[attr-defined]

    def gradients(self, variant: Variant, number: int) -> list[torch.Tensor | None]:
        with variant.applied(), deterministic_kernels():
            self.step(variant, number)
        return [parameter.grad for parameter in self.workload.parameters]

    def gradients_equal(self, variant: Variant, baseline: Variant) -> bool:
        length = variant.length(1)
        if length not in self._references:
            gradients = self.gradients(baseline, 1)
            self._references[length] = [None if g is None else g.clone() for g in gradients]
        return all(
            a is b if a is None or b is None else torch.equal(as_bytes(a), as_bytes(b))
            for a, b in zip(self._references[length], self.gradients(variant, 1), strict=True)
        )

    def read_ferry(self, variant: Variant, result: Measurement) -> None:
        if variant.runtime is None:
            return
        result.stats = variant.runtime.stats()
        self.note_offloaded(variant, result)
        result.pinned_bytes = result.stats["pinned_pool"]["reserved_bytes"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(self.args.profiles or folder, f"{self.file_stem(variant.spec)}.pb")
            variant.runtime.write_profile(path)
            result.profile = base64.b64encode(path.read_bytes()).decode()

    def file_stem(self, spec: Spec) -> str:
        return f"{self.workload.name}_{spec}".replace("=", "_").replace("+", "_")

    def make(self, spec: Spec) -> Variant:
        config = dict(self.args.config)
        if self.args.traces:
            config["trace"] = {"path": str(self.args.traces / f"{self.file_stem(spec)}.json")}
        return Variant(spec, self.workload, self.activation_bytes, config)

    def run_group(self, specs: list[Spec]) -> list[Measurement]:
        """Measures variants, and their baselines, in turns."""
        results = {
            spec: Measurement(str(spec), spec.family)
            for spec in [*(spec.baseline for spec in specs), *specs]
        }
        made: dict[Spec, Variant] = {}

        def working() -> Iterator[tuple[Variant, Measurement]]:
            return ((made[spec], r) for spec, r in results.items() if r.error is None)

        gc.collect()
        for spec, result in results.items():
            with noting_failure(result):
                made[spec] = self.make(spec)
                result.budget_bytes = made[spec].budget
                if spec == spec.baseline and "varying" in spec.options:
                    self.meet_lengths(made[spec])
                with made[spec].applied():
                    self.warm_up(made[spec], result)
        for number in range(self.turns):
            # A card at its power limit runs faster after a rest, so the order alternates.
            for variant, result in list(working())[:: -1 if number % 2 else 1]:
                with noting_failure(result), variant.applied():
                    self.take_turn(variant, result, number)
        for variant, result in working():
            with noting_failure(result):
                self.read_ferry(variant, result)
                self.relate(result, results[variant.spec.baseline])
                # Fused kernels round differently from eager ones.
                if self.args.check and variant.spec.name != "compile":
                    baseline = made[variant.spec.baseline]
                    result.gradients_equal = self.gradients_equal(variant, baseline)
        # They would count towards the next group's peaks.
        self._references.clear()
        return list(results.values())

    def relate(self, result: Measurement, base: Measurement) -> None:
        pairs = zip(result.step_ms, base.step_ms, strict=True)
        ratios = [own / plain for own, plain in pairs]
        result.time = statistics.median(ratios)
        if len(ratios) > 1:
            result.time_error = 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5
        if self.on_gpu:
            allocated = base.peak_allocated_bytes - result.peak_allocated_bytes
            reserved = base.peak_reserved_bytes - result.peak_reserved_bytes
            result.saved = allocated / self.activation_bytes
            result.saved_reserved = reserved / self.activation_bytes


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def describe(result: Measurement) -> str:
    if result.error:
        return f"  {result.variant:44s} {result.error[:400]}"
    memory = ""
    if result.saved is not None:
        memory = (
            f"saved {result.saved:6.1%} (reserved {result.saved_reserved:6.1%})  "
            f"peak {result.peak_allocated_bytes / 1e9:5.2f} GB  "
        )
    pinned = f"pinned {result.pinned_bytes / 1e9:5.2f} GB"
    if result.peak_offloaded_bytes:
        pinned += f" for {result.peak_offloaded_bytes / 1e9:5.2f} offloaded"
    verdict = {True: "equal", False: "GRADIENTS DIFFER", None: ""}[result.gradients_equal]
    return (
        f"  {result.variant:44s} {result.time:5.3f}x +-{result.time_error:5.3f} "
        f"{statistics.median(result.step_ms):7.1f} ms "
        f"(host {statistics.median(result.host_ms):5.1f}, first {result.warmup_ms[0]:5.0f})  "
        f"{memory}{pinned}  {verdict}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=variants.HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("variants", nargs="*", help="as below; W/VARIANT runs on workload W alone")
    add("--workloads", help=f"of {', '.join(RECIPES)} (default: L,G; tiny without a GPU)")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="MODULE:CALLABLE[=F,...]",
        help="adds a peer. At each step it is called for a context manager, with as many of the "
        "parameters and the budget in bytes as it takes",
    )
    add("--rounds", type=int, default=4, help="turns of each variant; five times as many on G")
    add("--warmup", type=int, default=4, help="earlier steps, from which Ferry learns")
    add("--group", type=int, default=6, help="variants that take turns, and so pin memory, at once")
    add("--training-steps", type=int, help="overrides how long the models are trained first")
    add("--no-check", dest="check", action="store_false", help="does not compare gradients")
    add("--config", type=json.loads, default={}, help="further config for Ferry, as JSON")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, default=Path("saved_tensors.json"))
    add("--chart", type=Path, help="an image to draw; chart.py draws it from the JSON too")
    add("--traces", type=Path, help="a folder for Ferry's timelines")
    add("--profiles", type=Path, help="a folder for Ferry's profiles, which `ferryctl plan` reads")
    args = parser.parse_intermixed_args()

    args.workloads = (args.workloads or ("tiny" if args.device == "cpu" else "L,G")).split(",")
    if unknown := [name for name in args.workloads if name not in RECIPES]:
        parser.error(f"there is no workload {unknown[0]}")
    if args.rounds < 1 or args.warmup < 2 or args.group < 1:
        parser.error("--rounds and --group are at least 1, and --warmup at least 2")
    texts = args.variants or DEFAULT_VARIANTS + ["trl"] * bool(importlib.util.find_spec("trl"))
    args.specs = {name: [] for name in args.workloads}
    for text in [*texts, *args.peer]:
        only, _, text = text.rpartition("/")
        if only and only not in args.workloads:
            parser.error(f"{only} is not among the workloads")
        try:
            for name in [only] if only else args.workloads:
                args.specs[name] += variants.parse(text)
        except ValueError as error:
            parser.error(str(error))
    return args


def main() -> None:
    # Deterministic cuBLAS needs it before its first use. It is the default size on Hopper.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    args = parse_arguments()
    device = torch.device(args.device)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "command": sys.argv[1:],
        "workloads": [],
    }
    failed = False
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name, specs in args.specs.items():
        comparison = Comparison(Workload(name, device, args.training_steps), args)
        title, size = comparison.workload.title, comparison.activation_bytes
        print(f"{name}: {title}; {size / 1e9:.2f} GB of activations", flush=True)
        rows: list[dict[str, Any]] = []
        report["workloads"].append(
            {"name": name, "title": title, "activation_bytes": size, "variants": rows}
        )
        specs = specs or [_BASELINE]
        for start in range(0, len(specs), args.group):
            for result in comparison.run_group(specs[start : start + args.group]):
                print(describe(result), flush=True)
                rows.append(dataclasses.asdict(result))
                # A peer's differing gradients are a finding. Ferry's are a failure.
                wrong = result.family.startswith("ferry") and result.gradients_equal is False
                failed |= wrong or result.error is not None
            args.json.write_text(json.dumps(report))
        del comparison
        gc.collect()
    if args.chart:
        importlib.import_module("chart").draw(report, args.chart)
    sys.exit(failed)


if __name__ == "__main__":
    main()
