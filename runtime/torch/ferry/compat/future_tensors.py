"""Replaces future_tensors.py."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ferry import _C
from ferry._readback import Values
from ferry.compat._runtimes import runtime

__all__ = ["DelayedDeviceHostHandler", "FutureTensors"]


def _device_of(values: Values) -> torch.device:
    if not isinstance(values, dict):
        values = {"": values}
    device = None
    for value in values.values():
        if isinstance(value, torch.Tensor):
            device = value.device
            if not value.is_cpu:
                break
    if device is None:
        raise ValueError(
            "FutureTensors.device_to_host requires at least one tensor entry, "
            f"but got only {list(values)}"
        )
    return device


class FutureTensors:
    """A tensor, or a dict of tensors and other values, on its way to the host."""

    __slots__ = ("_native",)

    def __init__(self, native: _C.Future) -> None:
        self._native: _C.Future | None = native

    @classmethod
    def device_to_host(cls, xs_device: Values, *, d2h_stream: torch.cuda.Stream) -> FutureTensors:
        """Takes a snapshot on the current stream. Nothing is queued on `d2h_stream`."""
        return cls(_C.Future(runtime(_device_of(xs_device))._native, xs_device))

    def wait(self) -> Any:
        native, self._native = self._native, None
        if native is None:
            raise RuntimeError("FutureTensors.wait() was called more than once")
        return native.wait(None)


@dataclasses.dataclass(slots=True, kw_only=True)
class DelayedDeviceHostHandler:
    """Passes what one step computes on the device to the next step's `postprocess_on_host`."""

    d2h_stream: torch.cuda.Stream
    _future: FutureTensors | None = None

    def step(
        self,
        *,
        compute_on_device: Callable[[], Values | None],
        postprocess_on_host: Callable[[Any], None],
    ) -> None:
        pending, self._future = self._future, None
        if pending is not None:
            postprocess_on_host(pending.wait())
        values = compute_on_device()
        if values is not None:
            self._future = FutureTensors.device_to_host(values, d2h_stream=self.d2h_stream)
