#!/usr/bin/env python3
"""Trains twice, with Ferry's features off and on, and checks the losses and the memory.

Usage: soak.py TRAINER [TRAINER_FLAG]...
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]

# Flags given on the command line come later, and so win.
FLAGS = [
    "--steps=5000",
    "--layers=2",
    "--width=256",
    "--sequence_length=128",
    "--batch_size=32",
    "--learning_rate=0.001",
]
OFF = {"readback": {"lag": 0}, "loader": {"prefetch": 0}}
TRACE_BYTES = 1 << 20
# Resident memory may grow by the report's lists, the trace buffer and malloc's overhead.
RESIDENT_SLACK = 8 << 20


def train(command: list[str], config: Report, folder: Path) -> Report:
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"--config={folder}/config.json", f"--report={folder}/report.json"]
    subprocess.run([*command, *files], check=True, stdout=subprocess.DEVNULL)
    report: Report = json.loads((folder / "report.json").read_text())
    return report


def everything_on(budget: int, trace: Path) -> Report:
    return {
        "saved_tensors": {"device_budget": str(budget), "compression": "LOSSLESS"},
        "readback": {"lag": 4},
        "trace": {"path": str(trace), "buffer_size": str(TRACE_BYTES)},
    }


def checks(off: Report, on: Report) -> Iterator[tuple[bool, str]]:
    losses = off["losses"]
    yield on["losses"] == losses, f"the {len(losses)} losses are the same"
    yield on["gradient_norms"] == off["gradient_norms"], "the gradient norms are the same"
    yield losses[-1] < losses[0], f"the loss falls: {losses[0]:.4f} to {losses[-1]:.4f}"

    saved = on["stats"]["saved_tensors"]
    for name in ["offloaded_bytes", "codec_input_bytes", "recomputed_bytes"]:
        yield saved[name] > 0, f"{name} shows use: {saved[name]}"
    yield saved["live_bytes"] == 0, f"nothing stays saved: {saved['live_bytes']} bytes"

    # The first fifth of the run is warm-up.
    warm, *later = on["memory"][1:]
    for name in [
        "device_reserved_bytes",
        "pinned_bytes",
        "resident_bytes",
        "driver_allocations",
        "device_synchronizations",
    ]:
        most = max(sample[name] for sample in later)
        slack = RESIDENT_SLACK if name == "resident_bytes" else 0
        yield (
            most <= warm[name] + slack,
            f"{name} is flat: {warm[name]} at step {warm['step']}, then at most {most}",
        )


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if not arguments or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    command = [os.path.abspath(arguments[0]), *FLAGS, *arguments[1:]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            off = train(command, OFF, folder)
            if len(off["losses"]) < 10:
                print("soak: --steps must be at least 10", file=sys.stderr)
                return 2
            budget = off["stats"]["saved_tensors"]["peak_live_bytes"] // 4
            config = everything_on(budget, folder / "trace.json")
            on = train([*command, "--recompute"], config, folder)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"soak: {error}", file=sys.stderr)
            return 1
        events = len(json.loads((folder / "trace.json").read_text())["traceEvents"])

    seconds = [report["memory"][-1]["seconds"] for report in (off, on)]
    print(f"{on['device']}: {seconds[0]:.1f} s with everything off, {seconds[1]:.1f} s on")
    results = [*checks(off, on), (events > 0, f"the trace has {events} events")]
    for passed, text in results:
        print(f"{'ok' if passed else 'FAILED':6} {text}")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
