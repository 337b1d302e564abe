"""Measures module moves and `MemoryBuffer.add` beside the Python originals."""

from __future__ import annotations

import argparse
import importlib
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import torch

from ferry import compat

_BURST = 64


def import_original(folder: Path, name: str) -> Any:
    """Imports a module as part of a package, with a stand-in for the `.log` that it may want."""
    package, log = types.ModuleType("originals"), types.ModuleType("originals.log")
    package.__path__ = [str(folder)]
    vars(log)["get_logger"] = logging.getLogger
    sys.modules.update({"originals": package, "originals.log": log})
    sys.dont_write_bytecode = True
    return importlib.import_module(f"originals.{name}")


def resident_set() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def round_trips(ops: Any, gigabytes: float, rounds: int) -> dict[str, Any]:
    """Moves a module of 32 MiB matrices, each with a bias, from the CPU to the GPU and back."""
    torch.manual_seed(0)
    count = max(1, round(gigabytes * 1e9 / (2 * 4096 * 4096)))
    with torch.device("cuda"):
        layers = [torch.nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(count)]
    module = torch.nn.Sequential(*layers)
    wanted = [param.detach().clone() for param in module.parameters()]
    module.cpu()
    seconds, resident = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        for device in ("cuda", "cpu"):
            ops.move_module_to(module, device)
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        resident.append(resident_set())
    pairs = zip(module.parameters(), wanted, strict=True)
    return {
        "bytes": sum(param.nbytes for param in wanted),
        "first_round_s": seconds[0],
        "round_s": statistics.median(seconds[1:]),
        "resident_set_bytes": resident,
        "intact": all(got.is_cpu and torch.equal(got.cuda(), old) for got, old in pairs),
    }


def add_microseconds(modules: list[Any]) -> list[float]:
    """The median host time of adding 4 KiB, with the modules taking turns."""
    source = torch.randn(1024, device="cuda")
    buffers = [each.MemoryBuffer("b", _BURST * 1024, torch.float32, False) for each in modules]
    samples: list[list[float]] = [[] for _ in modules]
    for _ in range(200):
        for buffer, times in zip(buffers, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST):
                buffer.add(source)
            buffer.reset()
            times.append((time.perf_counter() - start) / _BURST * 1e6)
    return [statistics.median(times) for times in samples]


def compare_add(folder: Path, cpp_results: Path | None) -> dict[str, float]:
    # The original asks for its rank.
    with tempfile.TemporaryDirectory() as store:
        torch.distributed.init_process_group("gloo", f"file://{store}/s", rank=0, world_size=1)
        original, python = add_microseconds([import_original(folder, "memory_buffer"), compat])
        torch.distributed.destroy_process_group()
    times = {"original": original, "ferry.compat": python}
    if cpp_results is not None:
        runs = json.loads(cpp_results.read_text())["benchmarks"]
        times["C++"] = next(run for run in runs if "/Add" in run["name"])["real_time"] / 1e3
    for name, micros in times.items():
        print(f"add 4 KiB, {name}: {micros:.2f} us, {micros / original:.2f} of the original's")
    return times


def compare_moves(folder: Path, gigabytes: float, rounds: int) -> dict[str, Any]:
    moves = {
        "original": round_trips(import_original(folder, "tensor_ops"), gigabytes, 3),
        "ferry.compat": round_trips(compat, gigabytes, rounds),
    }
    for name, move in moves.items():
        resident = move["resident_set_bytes"]
        print(
            f"{move['bytes'] / 1e9:.2f} GB there and back, {name}: {move['round_s']:.3f} s "
            f"({moves['original']['round_s'] / move['round_s']:.1f}x), "
            f"the first time {move['first_round_s']:.3f} s; resident set "
            f"{resident[0] / 1e9:.3f} GB after round 1 and {resident[-1] / 1e9:.3f} GB after round "
            f"{len(resident)}; intact: {move['intact']}"
        )
    return moves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has tensor_ops.py and memory_buffer.py")
    parser.add_argument("--cpp", type=Path, help="what buffer_benchmark --benchmark_out wrote")
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the originals need a GPU, and PyTorch sees none")
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    print(torch.cuda.get_device_name())
    results = {
        "device": torch.cuda.get_device_name(),
        "add_us": compare_add(args.folder, args.cpp),
        "moves": (moves := compare_moves(args.folder, args.gigabytes, args.rounds)),
    }
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if not all(move["intact"] for move in moves.values()):
        sys.exit("a module did not survive its round trips")


if __name__ == "__main__":
    main()
