"""Puts the batches of any iterable on the device."""

from __future__ import annotations

import atexit
import functools
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ferry import _C
from ferry._staging import receiver
from ferry._staging.rebuilt_batch import RebuiltBatch, set_aside

_Batch = TypeVar("_Batch")

# What loops read from a DataLoader. Its position is left out, as it is ahead of the trainer's.
_FORWARDED = frozenset(
    {"batch_sampler", "batch_size", "collate_fn", "dataset", "drop_last", "num_workers", "sampler"}
)

_epochs: weakref.WeakSet[_C.Epoch] = weakref.WeakSet()


@atexit.register
def _await_uploads() -> None:
    """Freeing a tensor may take the GIL, which ends a thread once Python is shutting down."""
    for epoch in list(_epochs):
        epoch.await_idle()


class _Stoppable(Generator[_Batch, None, None]):
    """Gives an iterator the rest of a generator's methods."""

    def send(self, value: None) -> _Batch:
        return next(self)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> _Batch:
        self.close()
        return Generator.throw(self, kind, value, traceback)


class _Epoch(_C.Epoch):
    """One pass over a source. A native class cannot inherit from `Generator`."""

    send = _Stoppable.send
    throw = _Stoppable.throw

    def __init__(
        self, runtime: _C.Runtime, device: torch.device, source: Iterator[Any], ahead: int
    ) -> None:
        from_workers = receiver.has_workers(source)
        if from_workers:
            receiver.attach(source)
        rebuild = functools.partial(RebuiltBatch, device)
        aside = functools.partial(set_aside, device)
        super().__init__(runtime, source, ahead, from_workers, rebuild, aside)
        _epochs.add(self)

    def __iter__(self) -> _Epoch:
        return self


class Batches(_Stoppable[_Batch]):
    """What `Runtime.batches` returns: the source's batches, with their tensors on the device.

    Like a `DataLoader`, it starts a new epoch for each loop. Like an iterator, it also takes
    `next()`. A loop goes on with an unfinished epoch if `next()` has been called on this object
    during it, or if the source is itself an iterator.
    """

    def __init__(
        self, runtime: _C.Runtime, device: torch.device, source: Iterable[_Batch], ahead: int
    ) -> None:
        if not (isinstance(source, Iterable) or hasattr(type(source), "__getitem__")):
            raise TypeError(f"'{type(source).__name__}' object is not iterable")
        self._runtime, self._device, self._source, self._ahead = runtime, device, source, ahead
        self._epoch: _Epoch | None = None
        self._used_as_iterator = False

    def __iter__(self) -> Generator[_Batch, None, None]:
        goes_on = self._used_as_iterator or isinstance(self._source, Iterator)
        if goes_on and self._epoch is not None and not self._epoch.finished():
            return self._epoch
        # A DataLoader's old workers end before its new ones start.
        self._epoch, self._used_as_iterator = None, False
        return self._current_epoch()

    def __next__(self) -> _Batch:
        self._used_as_iterator = True
        # Python looks for Ctrl-C after a call of next(), which would lose the batch, but not here.
        batch: _Batch
        for batch in self._current_epoch():
            return batch
        raise StopIteration

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self._source, name)
        raise AttributeError(f"'Batches' object has no attribute '{name}'")

    def close(self) -> None:
        """Ends the epoch, and drops the batches that were taken early."""
        if self._epoch is None:
            self._epoch = _Epoch(self._runtime, self._device, iter(()), self._ahead)
        self._epoch.close()
        if isinstance(self._source, Iterator):
            self._source = ()

    def _current_epoch(self) -> _Epoch:
        if self._epoch is None:
            self._epoch = _Epoch(self._runtime, self._device, iter(self._source), self._ahead)
        return self._epoch


def on_device(
    runtime: _C.Runtime, device: torch.device, source: Iterable[_Batch], ahead: int
) -> Batches[_Batch]:
    return Batches(runtime, device, source, ahead)
