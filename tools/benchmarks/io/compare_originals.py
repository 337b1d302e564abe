"""Sets the host times of io_benchmark beside those of the Python originals, on this machine.

io_benchmark --benchmark_out=io.json
python3 compare_originals.py FOLDER io.json
"""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch


def median_microseconds(call: Callable[[], object], burst: int) -> float:
    """Times `burst` calls at a time on an idle device, as io_benchmark does."""
    samples = []
    for _ in range(300):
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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", help="holds pinned_staging.py and future_tensors.py")
    parser.add_argument("report", type=Path, help="what io_benchmark wrote")
    args = parser.parse_args()
    sys.path.insert(0, args.folder)

    ours: dict[tuple[str, int], list[float]] = {}
    for run in json.loads(args.report.read_text())["benchmarks"]:
        name, _, arguments = run["name"].partition("/")
        if name in _PEERS and run["run_type"] == "iteration":
            ours.setdefault((name, int(arguments.split("/")[0])), []).append(run["real_time"])
    if not ours:
        parser.error(f"{args.report} has none of {', '.join(_PEERS)}")

    print(f"{torch.cuda.get_device_name()}, microseconds of host time")
    print(f"{'':22s}{'Ferry':>8s}{'original':>10s}{'ratio':>8s}")
    for (name, size), samples in ours.items():
        ferry, original = statistics.median(samples), _PEERS[name](size)
        print(f"{f'{name}/{size}':22s}{ferry:8.2f}{original:10.1f}{original / ferry:7.1f}x")


if __name__ == "__main__":
    main()
