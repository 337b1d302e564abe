"""Writes the activations that some layers of a workload save, for codec_benchmark to read.

Run it from the top of the repository:

    python3 -m tools.benchmarks.codec.dump_activations L /tmp/activations
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from tools.benchmarks import workloads


def dump(tensors: list[torch.Tensor], folder: Path) -> int:
    """Writes each tensor's storage as NUMBER.DTYPE, and returns the bytes written."""
    folder.mkdir(parents=True)
    total = 0
    for number, tensor in enumerate(tensors):
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        dtype = str(tensor.dtype).removeprefix("torch.")
        raw.cpu().numpy().tofile(folder / f"{number:03}.{dtype}")
        total += raw.numel()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a workload's activations to files.")
    parser.add_argument("workload", choices=workloads.RECIPES)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--every", type=int, default=4, help="take one layer in this many")
    parser.add_argument("--min-size", type=int, default=1 << 20, help="skip smaller storages")
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    workload = workloads.Workload(args.workload, args.device)
    saved = [t for t in workload.activations() if t.untyped_storage().nbytes() >= args.min_size]
    # Every layer saves the same kinds of tensor, so a stretch of this many has one of each.
    stretch = max(len(saved) // len(workload.layers), 1)
    chosen = [t for i, t in enumerate(saved) if i // stretch % args.every == args.every // 2]
    total = dump(chosen, args.folder)
    print(f"wrote {len(chosen)} of {len(saved)} storages, {total / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
