"""Measures the host time of one call of ferry.compat, beside that of the Python originals."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Case:
    # Its name among the originals, and in ferry.compat.
    module: str
    # Makes the call to be timed from the module that implements it.
    make: Callable[[Any, torch.device], Callable[[], object]]
    # The calls between two synchronisations.
    burst: int

    def timer(self, package: str, device: torch.device) -> Callable[[], float]:
        """Returns a function that runs one burst and gives the microseconds of each call."""
        call = self.make(importlib.import_module(package + self.module), device)

        def microseconds() -> float:
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(self.burst):
                call()
            return (time.perf_counter() - start) / self.burst * 1e6

        return microseconds


def upload(tokens: int) -> Case:
    def make(module: Any, device: torch.device) -> Callable[[], object]:
        staging = module.PinnedBatchStaging(tokens, 128, device)
        batch = (
            torch.ones(tokens, dtype=torch.int32),
            torch.ones(tokens, dtype=torch.int64),
            torch.ones(128, dtype=torch.int32),
            torch.ones(2 * tokens, dtype=torch.int32),
        )
        return lambda: staging.upload(*batch)

    return Case("pinned_staging", make, burst=8)


def handler_step(count: int) -> Case:
    def make(module: Any, device: torch.device) -> Callable[[], object]:
        values = {str(i): torch.randn(16, device=device) for i in range(count)}
        handler = module.DelayedDeviceHostHandler(
            d2h_stream=torch.get_device_module(device).Stream()
        )
        return lambda: handler.step(
            compute_on_device=lambda: values, postprocess_on_host=lambda _: None
        )

    return Case("future_tensors", make, burst=1)


def pack_and_unpack() -> Case:
    def make(module: Any, device: torch.device) -> Callable[[], object]:
        hooks = module.AsyncSavedTensors()
        tensor = torch.randn(1024, device=device)
        return lambda: hooks.unpack_hook(hooks.pack_hook(tensor))

    return Case("saved_tensors", make, burst=8)


_CASES = {
    "PinnedBatchStaging.upload, 1,024 tokens": upload(1024),
    "PinnedBatchStaging.upload, 49,152 tokens": upload(49152),
    "DelayedDeviceHostHandler.step, 1 tensor": handler_step(1),
    "DelayedDeviceHostHandler.step, 8 tensors": handler_step(8),
    "DelayedDeviceHostHandler.step, 32 tensors": handler_step(32),
    "AsyncSavedTensors pack and unpack, 4 KiB": pack_and_unpack(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--originals", help="their folder; without it, Ferry is measured alone")
    parser.add_argument("--rounds", type=int, default=5, help="turns, of 60 repeats each")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    packages = {"ferry": "ferry.compat."}
    if args.originals:
        sys.path.insert(0, args.originals)
        packages["original"] = ""

    report = {}
    for name, case in _CASES.items():
        timers = {side: case.timer(package, device) for side, package in packages.items()}
        samples: dict[str, list[float]] = {side: [] for side in timers}
        for _ in range(args.rounds):
            for side, timer in timers.items():
                samples[side] += [timer() for _ in range(60)]
        medians = report[name] = {side: statistics.median(v) for side, v in samples.items()}
        line = "  ".join(f"{side} {value:6.1f} us" for side, value in medians.items())
        if args.originals:
            line += f"  {medians['original'] / medians['ferry']:4.1f}x as fast"
        print(f"{name:44s} {line}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
