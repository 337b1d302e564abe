"""Sets the host times of io_benchmark or pack_benchmark beside those of the Python originals.

The two take turns, because a machine's speed drifts by more than the margins of interest.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from calls_benchmark import Case, handler_step, pack_and_unpack, upload

# By the name of the C++ case. The original cannot fill in place, so its upload is the peer of both.
_PEERS: dict[str, Case] = {
    **{
        f"{case}/{tokens}": upload(tokens)
        for case in ("UploadCopyIn", "SubmitInPlace")
        for tokens in (1024, 49152)
    },
    **{f"HandlerStep/{count}": handler_step(count) for count in (1, 8, 32)},
    "PackAndUnpack/offloaded": pack_and_unpack(),
}


def time_original(case: str, device: torch.device) -> float:
    timer = _PEERS[case].timer(package="", device=device)
    return statistics.median(timer() for _ in range(120))


def time_ferry(command: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        cases = "|".join(_PEERS)
        flags = [f"--benchmark_filter=^({cases})/", f"--benchmark_out={report}"]
        result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        if result.returncode != 0 or not report.exists() or not report.stat().st_size:
            sys.exit(f"no host times from {shlex.join(command)}\n{result.stdout}{result.stderr}")
        runs = json.loads(report.read_text())["benchmarks"]
    return {
        "/".join(run["name"].split("/")[:2]): run.get("us_per_tensor", run["real_time"])
        for run in runs
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("folder", help="holds the originals")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="runs the C++ benchmark")
    args = parser.parse_args()
    if not args.command:
        parser.error("give the path of io_benchmark or pack_benchmark")
    sys.path.insert(0, args.folder)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    pairs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(args.rounds):
        for case, ferry in time_ferry(args.command).items():
            pairs.setdefault(case, []).append((ferry, time_original(case, device)))

    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, median microseconds of host time")
    print(f"{'':24s}{'Ferry':>8s}{'original':>10s}{'ratio':>8s}  by round")
    for case, rounds in pairs.items():
        ferry, original = map(statistics.median, zip(*rounds, strict=True))
        each = " ".join(f"{theirs / ours:.1f}" for ours, theirs in rounds)
        print(f"{case:24s}{ferry:8.2f}{original:10.1f}{original / ferry:7.1f}x  {each}")


if __name__ == "__main__":
    main()
