"""Measures the host time that Ferry's hooks add to each tensor that PyTorch saves and uses.

A step is a chain of operations, each of which saves one tensor, and its backward pass. Steps with
and without hooks take turns, and a figure is the median difference, for each saved tensor.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import operator
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

import ferry

Hooks = Callable[[], AbstractContextManager[object]]

# Each case's tensor size in KiB, and the share of the tensors that fits its budget, if it has one.
_CASES: dict[str, tuple[int, float | None]] = {
    "stays, no budget": (4, None),
    "stays, within a budget": (4, 2),
    "4 KiB, half move": (4, 0.5),
    "4 KiB, all move": (4, 0),
    "256 KiB, half move": (256, 0.5),
    "2 MiB, half move": (2048, 0.5),
}


def empty_hooks() -> AbstractContextManager[object]:
    """Two C functions that only hold the tensor, which shows what PyTorch charges for any hooks."""
    return torch.autograd.graph.saved_tensors_hooks(slice, operator.attrgetter("stop"))


def copying_hooks() -> AbstractContextManager[object]:
    """Two that copy it on its device, which is the least that a move out and back can cost."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, torch.Tensor.clone)


def step_seconds(x: torch.Tensor, count: int, hooks: Hooks) -> float:
    torch.get_device_module(x.device).synchronize()
    start = time.perf_counter()
    with hooks():
        y = x.clone()
        for _ in range(count):
            y = y.sin()
    torch.autograd.grad(y, x, x)
    return time.perf_counter() - start


def added_microseconds(x: torch.Tensor, count: int, steps: int, hooks: Hooks) -> float:
    added = [
        step_seconds(x, count, hooks) - step_seconds(x, count, contextlib.nullcontext)
        for _ in range(steps)
    ]
    return statistics.median(added) / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tensors", type=int, default=128, help="saved in each step")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--only", default="", help="runs the cases whose names contain this")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device(args.device)
    report: dict[str, dict[str, float]] = {}

    def measure(kib: int, hooks: Hooks) -> float:
        x = torch.ones(kib * 256, device=device, requires_grad=True)
        return added_microseconds(x, args.tensors, args.steps, hooks)

    for name, hooks in {"empty hooks": empty_hooks, "copying hooks": copying_hooks}.items():
        floor = measure(4, hooks)
        report[name] = {"us_per_tensor": floor, "moved": 0}
        print(f"{name:24s} {floor:7.2f} us", flush=True)
    for name, (kib, share) in _CASES.items():
        if args.only not in name:
            continue
        budget = "unlimited" if share is None else int(share * args.tensors * kib * 1024)
        runtime = ferry.Runtime(f'saved_tensors {{ device_budget: "{budget}" }}', device)
        microseconds = measure(kib, runtime.saved_tensors)
        moved = runtime.stats()["saved_tensors"]["cpu_copies"] / (args.tensors * args.steps)
        report[name] = {"us_per_tensor": microseconds, "moved": moved}
        print(f"{name:24s} {microseconds:7.2f} us, {moved:4.0%} moved", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
