"""Receives the batches of a `DataLoader`'s workers on a thread, as `pin_memory=True` does.

Each tensor costs a connection to its worker and a memory mapping, which for a small batch is far
more than its upload. Only that moves to the thread. The sampler stays on the trainer's.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.context
import queue
import threading
import weakref
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

# Each tensor that has been received holds a file descriptor.
_MAX_WAITING = 4
# How soon the thread notices that it should stop.
_POLL_SECONDS = 0.1
# A worker that was killed in the middle of a message leaves the thread waiting for good.
_JOIN_SECONDS = 5.0


class _Thread(threading.Thread):
    """Moves messages from `results` to `received`, until it is stopped or has met an error."""

    def __init__(self, results: Any) -> None:
        super().__init__(name="ferry-receiver", daemon=True)
        self.results = results
        self.received: queue.Queue[tuple[Any, Exception | None]] = queue.Queue(_MAX_WAITING)
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> None:
        try:
            while not self._stopping:
                with contextlib.suppress(queue.Empty):
                    self._put(self.results.get(timeout=_POLL_SECONDS), None)
        except Exception as error:
            self._put(None, error)

    def _put(self, message: Any, error: Exception | None) -> None:
        while not self._stopping:
            with contextlib.suppress(queue.Full):
                self.received.put((message, error), timeout=_POLL_SECONDS)
                return


@atexit.register
def _stop_threads() -> None:
    """A thread that is inside PyTorch when Python shuts down aborts the process."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, _Thread)]
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join(_JOIN_SECONDS)


class _Receiver:
    """Stands in for the queue from which a `DataLoader`'s iterator takes its workers' results."""

    def __init__(self, results: Any) -> None:
        self._thread = _Thread(results)
        self._failed = False
        weakref.finalize(self, self._thread.stop)
        self._thread.start()

    def get(self, timeout: float | None = None) -> Any:
        thread = self._thread
        if self._failed or (not thread.is_alive() and thread.received.empty()):
            return thread.results.get(timeout=timeout)
        message, error = thread.received.get(timeout=timeout)
        if error is not None:
            self._failed = True
            raise error
        return message


def has_workers(iterator: object) -> bool:
    return type(iterator) is _MultiProcessingDataLoaderIter


def attach(iterator: Any) -> None:
    """Gives a `DataLoader`'s iterator a thread for the rest of its life, unless it has one.

    Only forked workers qualify. Others can send CUDA tensors, which are ordered on the current
    stream of the thread that receives them.
    """
    results = getattr(iterator, "_worker_result_queue", None)
    if results is None or getattr(iterator, "_data_queue", None) is not results:
        return
    if all(_is_forked(worker) for worker in iterator._workers):
        iterator._data_queue = _Receiver(results)


def _is_forked(worker: Any) -> bool:
    if isinstance(worker, multiprocessing.context.Process):
        return multiprocessing.get_start_method() == "fork"
    return isinstance(worker, multiprocessing.context.ForkProcess)
