"""What the frameworks' callbacks share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

import ferry
from ferry._config import Config


class AttachingCallback:
    """Keeps Ferry attached to a model for one run of training at a time.

    Attributes:
        runtime: That of the latest run, which stays readable after it. None before the first.
    """

    def __init__(self, *, memory_limit: int | str | None = "auto", config: Config = "") -> None:
        """The arguments are those of `ferry.attach`."""
        self.runtime: ferry.Runtime | None = None
        self._memory_limit, self._config = memory_limit, config
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        """Detaches Ferry from the model, if it is attached. The end of training does this."""
        self._cleanup.close()

    def _attach(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> Callable[[], AbstractContextManager[object]]:
        """Returns the handle's `step`."""
        # A batch-size finder starts training again after a run that never reached its end.
        self.close()
        self.runtime = None
        handle = ferry.attach(
            model, optimizer, memory_limit=self._memory_limit, config=self._config
        )
        self._cleanup.callback(handle.close)
        self.runtime = handle.runtime
        return handle.step
