"""Puts the batches of any iterable on the device."""

from __future__ import annotations

import atexit
import collections
import itertools
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ferry import _C, _host_time
from ferry._staging.batch_upload import Upload
from ferry.errors import Error, InvalidArgumentError

_Batch = TypeVar("_Batch")

# What loops read from a DataLoader. Its position is left out, as it is ahead of the trainer's.
_FORWARDED = frozenset(
    {"batch_sampler", "batch_size", "collate_fn", "dataset", "drop_last", "num_workers", "sampler"}
)

_uploaders: weakref.WeakSet[_C.Uploader] = weakref.WeakSet()


@atexit.register
def _await_uploaders() -> None:
    """Freeing a tensor may take the GIL, which ends a thread once Python is shutting down."""
    for uploader in list(_uploaders):
        uploader.await_idle()


def _may_succeed_later(error: Exception) -> bool:
    """Tells a lack of memory or a graph capture from a fault of the batch itself."""
    ours = isinstance(error, (Error, torch.OutOfMemoryError))
    return ours and not isinstance(error, InvalidArgumentError)


class _Stoppable(Generator[_Batch, None, None]):
    """Gives an iterator the rest of a generator's methods."""

    def send(self, value: None) -> _Batch:
        return next(self)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> _Batch:
        self.close()
        return super().throw(kind, value, traceback)


class _Epoch(_Stoppable[_Batch]):
    """One pass over a source.

    Its whole state is `_pending`, which each statement leaves valid, so that it can go on after an
    exception or Ctrl-C. An entry is an upload, the source's error, or a tuple of one batch that has
    been taken but not started. Only the last entry can be other than an upload.
    """

    def __init__(
        self, runtime: _C.Runtime, device: torch.device, source: Iterator[_Batch], ahead: int
    ) -> None:
        self._runtime, self._device, self._ahead = runtime, device, ahead
        self._source: Iterator[_Batch] | None = source
        self._pending: collections.deque[Upload | Exception | tuple[_Batch]] = collections.deque()
        self._uploader: _C.Uploader | None = None
        self._lock = threading.RLock()

    @property
    def finished(self) -> bool:
        return self._source is None and not self._pending

    def __next__(self) -> _Batch:
        removed = None
        try:
            with self._lock:
                batch = self._runtime.timed(_host_time.BATCHES, self._prepare_first)
                removed = self._pending[0]
                del self._pending[0]
        except BaseException:
            if removed is not None and removed not in self._pending:
                self._pending.appendleft(removed)
            raise
        return batch

    def close(self) -> None:
        """Drops the source's iterator, and the batches that were taken early."""
        with self._lock:
            self._source = None
            self._pending.clear()
            self._uploader = None

    def _advance(self) -> bool:
        """Takes one step towards having `ahead` batches beyond the next. False if it cannot."""
        last = self._pending[-1] if self._pending else None
        if isinstance(last, tuple):
            return self._start(last[0])
        if isinstance(last, Exception):
            return False
        if last is not None:
            last.native.let_go()
            if last.borrows or len(self._pending) > self._ahead:
                return False
            last.native.await_read()
        if self._source is None:
            return False
        count = len(self._pending)
        try:
            # One call takes the batch and stores it, so Ctrl-C cannot come between the two.
            taken = zip(itertools.islice(self._source, 1))
            self._runtime.timed(_host_time.DATA, self._pending.extend, taken)
        except Exception as error:
            self._pending.append(error)
        if len(self._pending) == count:
            self._source = None
        return True

    def _start(self, batch: _Batch) -> bool:
        if self._uploader is None:
            self._uploader = _C.Uploader(self._runtime)
        _uploaders.add(self._uploader)
        try:
            self._pending[-1] = Upload(self._uploader, self._device, batch)
        except Exception as error:
            if len(self._pending) > 1:
                # It is tried again in its turn, after the batches before it.
                return False
            if not _may_succeed_later(error):
                del self._pending[0]
            raise
        return True

    def _prepare_first(self) -> _Batch:
        """Returns the first pending batch, ready for the current stream."""
        while self._advance():
            pass
        if not self._pending:
            self.close()
            raise StopIteration
        first, last = self._pending[0], self._pending[-1]
        if isinstance(first, Exception):
            del self._pending[0]
            raise first
        assert isinstance(first, Upload)
        if isinstance(last, Upload) and last is not first:
            last.native.before_step()
        try:
            batch: _Batch = first.hand_over()
        except Exception as error:
            if not _may_succeed_later(error):
                del self._pending[0]
            raise
        return batch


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
        self._epoch: _Epoch[_Batch] | None = None
        self._used_as_iterator = False

    def __iter__(self) -> Generator[_Batch, None, None]:
        goes_on = self._used_as_iterator or isinstance(self._source, Iterator)
        if goes_on and self._epoch is not None and not self._epoch.finished:
            return self._epoch
        # A DataLoader's old workers end before its new ones start.
        self._epoch, self._used_as_iterator = None, False
        return self._current_epoch()

    def __next__(self) -> _Batch:
        self._used_as_iterator = True
        # Python looks for Ctrl-C after a call of next(), which would lose the batch, but not here.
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

    def _current_epoch(self) -> _Epoch[_Batch]:
        if self._epoch is None:
            self._epoch = _Epoch(self._runtime, self._device, iter(self._source), self._ahead)
        return self._epoch


def on_device(
    runtime: _C.Runtime, device: torch.device, source: Iterable[_Batch], ahead: int
) -> Batches[_Batch]:
    return Batches(runtime, device, source, ahead)
