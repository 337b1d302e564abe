"""Measures the host time of one call of ferry.compat, beside that of the Python originals."""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# Makes the call to be timed from the module that implements it.
Maker = Callable[[Any, torch.device], Callable[[], object]]


def upload(tokens: int) -> Maker:
    def make(module: Any, device: torch.device) -> Callable[[], object]:
        staging = module.PinnedBatchStaging(tokens, 128, device)
        batch = (
            torch.ones(tokens, dtype=torch.int32),
            torch.ones(tokens, dtype=torch.int64),
            torch.ones(128, dtype=torch.int32),
            torch.ones(2 * tokens, dtype=torch.int32),
        )
        return lambda: staging.upload(*batch)

    return make


def handler_step(count: int) -> Maker:
    def make(module: Any, device: torch.device) -> Callable[[], object]:
        values = {str(i): torch.randn(16, device=device) for i in range(count)}
        handler = module.DelayedDeviceHostHandler(
            d2h_stream=torch.get_device_module(device).Stream()
        )
        return lambda: handler.step(
            compute_on_device=lambda: values, postprocess_on_host=lambda _: None
        )

    return make


def pack_and_unpack(module: Any, device: torch.device) -> Callable[[], object]:
    hooks = module.AsyncSavedTensors()
    tensor = torch.randn(1024, device=device)
    return lambda: hooks.unpack_hook(hooks.pack_hook(tensor))


# A name, a module, a maker, and the calls between two synchronisations.
_CASES: list[tuple[str, str, Maker, int]] = [
    ("PinnedBatchStaging.upload, 1,024 tokens", "pinned_staging", upload(1024), 8),
    ("PinnedBatchStaging.upload, 49,152 tokens", "pinned_staging", upload(49152), 8),
    ("DelayedDeviceHostHandler.step, 1 tensor", "future_tensors", handler_step(1), 1),
    ("DelayedDeviceHostHandler.step, 8 tensors", "future_tensors", handler_step(8), 1),
    ("DelayedDeviceHostHandler.step, 32 tensors", "future_tensors", handler_step(32), 1),
    ("AsyncSavedTensors pack and unpack, 4 KiB", "saved_tensors", pack_and_unpack, 8),
]


def microseconds(call: Callable[[], object], count: int, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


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
    for name, module, make, count in _CASES:
        calls = {
            side: make(importlib.import_module(package + module), device)
            for side, package in packages.items()
        }
        samples: dict[str, list[float]] = {side: [] for side in calls}
        for _ in range(args.rounds):
            for side, call in calls.items():
                samples[side] += [microseconds(call, count, device) for _ in range(60)]
        medians = report[name] = {side: statistics.median(v) for side, v in samples.items()}
        line = "  ".join(f"{side} {value:6.1f} us" for side, value in medians.items())
        if args.originals:
            line += f"  {medians['original'] / medians['ferry']:4.1f}x as fast"
        print(f"{name:44s} {line}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
