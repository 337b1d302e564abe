"""Sets the host times of io_benchmark beside those of the Python originals, on this machine.

The two take turns, because a machine's speed drifts by more than the margins of interest.
"""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch


def median_microseconds(call: Callable[[], object], burst: int) -> float:
    """Times `burst` calls at a time on an idle device, as io_benchmark does."""
    samples = []
    for _ in range(120):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        samples.append((time.perf_counter() - start) / burst * 1e6)
    return statistics.median(samples)


def time_upload(tokens: int) -> float:
    module = importlib.import_module("pinned_staging")
    staging = module.PinnedBatchStaging(tokens, 128, torch.device("cuda"))
    batch = (
        torch.ones(tokens, dtype=torch.int32),
        torch.ones(tokens, dtype=torch.int64),
        torch.ones(128, dtype=torch.int32),
        torch.ones(2 * tokens, dtype=torch.int32),
    )
    return median_microseconds(lambda: staging.upload(*batch), 8)


def time_step(tensors: int) -> float:
    module = importlib.import_module("future_tensors")
    handler = module.DelayedDeviceHostHandler(d2h_stream=torch.get_device_module("cuda").Stream())
    values = {str(i): torch.randn(16, device="cuda") for i in range(tensors)}
    return median_microseconds(
        lambda: handler.step(compute_on_device=lambda: values, postprocess_on_host=lambda _: None),
        1,
    )


# By benchmark. The original cannot fill in place, so its upload is the peer of both.
_PEERS = {"UploadCopyIn": time_upload, "SubmitInPlace": time_upload, "HandlerStep": time_step}


def time_ferry(command: list[str]) -> dict[tuple[str, int], float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        flags = [f"--benchmark_filter={'|'.join(_PEERS)}", f"--benchmark_out={report}"]
        result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stdout + result.stderr)
        runs = json.loads(report.read_text())["benchmarks"]
    times = {}
    for run in runs:
        name, size = run["name"].split("/")[:2]
        times[name, int(size)] = run["real_time"]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("folder", help="holds pinned_staging.py and future_tensors.py")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="runs io_benchmark")
    args = parser.parse_args()
    if not args.command:
        parser.error("give the path of io_benchmark")
    sys.path.insert(0, args.folder)

    pairs: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for _ in range(args.rounds):
        for (name, size), ferry in time_ferry(args.command).items():
            pairs.setdefault((name, size), []).append((ferry, _PEERS[name](size)))

    print(f"{torch.cuda.get_device_name()}, median microseconds of host time")
    print(f"{'':22s}{'Ferry':>8s}{'original':>10s}{'ratio':>8s}  by round")
    for (name, size), rounds in pairs.items():
        ferry, original = map(statistics.median, zip(*rounds, strict=True))
        each = " ".join(f"{theirs / ours:.1f}" for ours, theirs in rounds)
        print(f"{f'{name}/{size}':22s}{ferry:8.2f}{original:10.1f}{original / ferry:7.1f}x  {each}")


if __name__ == "__main__":
    main()
