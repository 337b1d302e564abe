"""Times a loop fed by Runtime.batches, beside one with pin_memory=True and non_blocking copies.

A ratio below 1 means that the loop with Ferry is the faster. `next` is the time that the training
thread takes to get a batch while the device is idle, which leaves out waiting for earlier steps.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import ferry

_Batch = list[torch.Tensor]
# Batches at the start of an epoch that are not timed, as the loader's queue is then filling.
_WARM_UP = 6


class Repeated(Dataset[_Batch]):
    """Whole batches that cost a worker nothing but to send them."""

    def __init__(self, batch: _Batch, count: int) -> None:
        self._batch = [each.clone().share_memory_() for each in batch]  # type: ignore[no-untyped-call]
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> _Batch:
        return self._batch


@dataclasses.dataclass(frozen=True)
class Rig:
    rt: ferry.Runtime
    steps: int
    rounds: int

    @property
    def on_gpu(self) -> bool:
        return self.rt.device.type != "cpu"

    def synchronize(self) -> None:
        torch.get_device_module(self.rt.device).synchronize()

    def pinned_list(self, batch: _Batch) -> list[_Batch]:
        pinned = [tensor.pin_memory() if self.on_gpu else tensor for tensor in batch]
        return [pinned] * (_WARM_UP + self.steps)

    def loader(self, batch: _Batch, pin: bool) -> DataLoader[_Batch]:
        return DataLoader(
            Repeated(batch, _WARM_UP + self.steps),
            batch_size=None,
            num_workers=2,
            persistent_workers=True,
            pin_memory=pin and self.on_gpu,
        )

    def plain(self, source: Iterable[_Batch]) -> Iterator[_Batch]:
        for batch in source:
            yield [tensor.to(self.rt.device, non_blocking=True) for tensor in batch]

    def stepper(self, milliseconds: float, read_loss: bool) -> Callable[[_Batch], None]:
        """A step of about that much device time. Unless it reads its loss, the host runs ahead."""
        width = 4096 if self.on_gpu else 128
        weight = torch.zeros(width, width, device=self.rt.device, dtype=torch.bfloat16)
        for _ in range(2):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                torch.mm(weight, weight)
            self.synchronize()
        products = max(1, round(milliseconds / 1e3 * 20 / (time.perf_counter() - start)))

        def step(batch: _Batch) -> None:
            loss = batch[0].max()
            for _ in range(products):
                torch.mm(weight, weight)
            if read_loss:
                loss.item()

        return step

    def step_ms(self, batches: Iterator[_Batch], step: Callable[[_Batch], None]) -> float:
        for _ in range(_WARM_UP):
            step(next(batches))
        self.synchronize()
        start = time.perf_counter()
        for batch in batches:
            step(batch)
        self.synchronize()
        return (time.perf_counter() - start) / self.steps * 1e3

    def next_ms(self, batches: Iterator[_Batch]) -> float:
        times, size = [], 0
        for _ in range(_WARM_UP + min(self.steps // 2, 10)):
            self.synchronize()
            # A DataLoader's thread pins a few gigabytes a second, and must not be waited for.
            time.sleep(0.005 + size / 1.5e9)
            start = time.perf_counter()
            batch = next(batches)
            times.append((time.perf_counter() - start) * 1e3)
            size = sum(tensor.nbytes for tensor in batch)
        return statistics.median(times[_WARM_UP:])


def compare(
    rig: Rig, peer: Iterable[_Batch], source: Iterable[_Batch], step_lengths: list[float]
) -> dict[str, dict[str, float]]:
    """Milliseconds with PyTorch alone on `peer` and with Ferry on `source`, which take turns."""
    sides: dict[str, Callable[[], Iterator[_Batch]]] = {
        "pytorch": lambda: rig.plain(peer),
        "ferry": lambda: iter(rig.rt.batches(source)),
    }
    rows = {"next": {side: rig.next_ms(start()) for side, start in sides.items()}}
    for milliseconds in step_lengths:
        for read_loss in (False, True):
            step = rig.stepper(milliseconds, read_loss)
            rounds = [
                {side: rig.step_ms(start(), step) for side, start in sides.items()}
                for _ in range(rig.rounds)
            ]
            name = f"{milliseconds:g} ms step, {'loss read' if read_loss else 'host ahead'}"
            rows[name] = {side: statistics.median(each[side] for each in rounds) for side in sides}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one round of a few steps")
    parser.add_argument("--images", type=int, default=256, help="in a batch; 256 are 147 MiB")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rig = Rig(ferry.Runtime(), steps=16 if args.short else 60, rounds=1 if args.short else 5)
    images = [torch.randn(args.images, 3, 224, 224), torch.arange(args.images)]
    tokens = [torch.ones(8, 2048, dtype=torch.int64) for _ in range(3)]

    report = {}
    for data, batch, step_lengths in (("images", images, [20.0]), ("tokens", tokens, [2.0])):
        in_memory, pinning = rig.pinned_list(batch), rig.loader(batch, pin=True)
        for kind, peer, source, lengths in (
            ("pinned list", in_memory, in_memory, [0.5, *step_lengths]),
            ("loader with pin_memory", pinning, pinning, step_lengths),
            ("loader without", pinning, rig.loader(batch, pin=False), step_lengths),
        ):
            for measure, row in compare(rig, peer, source, lengths).items():
                name = f"{data}, {kind}: {measure}"
                report[name] = row | {"ratio": row["ferry"] / row["pytorch"]}
                print(
                    f"{name:56s} PyTorch {row['pytorch']:7.3f} ms  Ferry {row['ferry']:7.3f} ms  "
                    f"ratio {report[name]['ratio']:5.2f}",
                    flush=True,
                )
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
