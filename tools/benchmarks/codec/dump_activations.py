"""Writes the activations that some layers of a workload save, for codec_benchmark to read.

Run it from the top of the repository:

    python3 -m tools.benchmarks.codec.dump_activations L /tmp/activations
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from tools.benchmarks import workloads


def dump_layers(
    workload: workloads.Workload, folder: Path, every: int, min_size: int = 1 << 20
) -> None:
    """Writes each storage that one layer in `every` saves, as NUMBER.DTYPE in a new folder."""
    saved = [t for t in workload.activations() if t.untyped_storage().nbytes() >= min_size]
    # Every layer saves the same kinds of tensor, so a stretch of this many has one of each.
    stretch = max(len(saved) // len(workload.layers), 1)
    folder.mkdir(parents=True)
    for number, tensor in enumerate(saved):
        if number // stretch % every == every // 2:
            raw = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            dtype = str(tensor.dtype).removeprefix("torch.")
            raw.cpu().numpy().tofile(folder / f"{number:03}.{dtype}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a workload's activations to files.")
    parser.add_argument("workload", choices=workloads.RECIPES)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--every", type=int, default=4, help="take one layer in this many")
    parser.add_argument("--min-size", type=int, default=1 << 20, help="skip smaller storages")
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    workload = workloads.build(workloads.RECIPES[args.workload], args.device)
    dump_layers(workload, args.folder, args.every, args.min_size)


if __name__ == "__main__":
    main()
