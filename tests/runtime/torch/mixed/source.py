"""The batches of a program."""

import torch
from helpers import delay, pinned

from mixed.program import WIDTH


class Target(torch.Tensor):
    """A subclass, as in torchvision."""


class Source:
    """A few ragged batches for each epoch."""

    def __init__(self, program, device):
        self.epoch = 0
        self._program, self._device = program, device
        buffer = torch.zeros(2, program.rows + 2, WIDTH)
        self._buffer = pinned(buffer, device) if program.source == "reused_pinned" else buffer

    def __len__(self):
        return 2 + self._program.seed % 3

    def __iter__(self):
        return map(self._batch, range(100 * self.epoch, 100 * self.epoch + len(self)))

    def _batch(self, number):
        generator = torch.Generator().manual_seed(self._program.seed + number)
        rows, kind = self._program.rows + number % 3, self._program.source
        values = torch.randn(2, rows, WIDTH, generator=generator)
        if kind.startswith("reused"):
            values = self._buffer[:, :rows].copy_(values)
        elif kind == "pinned":
            values = pinned(values, self._device)
        elif kind == "downloaded":
            # The copy that fills it is still running when it is handed over.
            values = values.to(self._device)
            delay(self._device, milliseconds=2)
            values = values.to("cpu", non_blocking=True)
        target = values[1].as_subclass(Target) if number % 4 == 1 else values[1]
        return {"inputs": values[0], "rest": [target, number]}


class PlainBatches:
    """What `Runtime.batches` stands in for."""

    def __init__(self, source, device):
        self._source, self._device = source, device

    def __len__(self):
        return len(self._source)

    def __iter__(self):
        for batch in self._source:
            target, number = batch["rest"]
            inputs, target = (x.to(self._device, copy=True) for x in (batch["inputs"], target))
            yield {"inputs": inputs, "rest": [target, number]}
