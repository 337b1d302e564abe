"""The originals take no runtime, so their replacements share one for each device."""

import threading

import torch

from ferry._runtime import Device, Runtime, resolve_device

_lock = threading.Lock()
_runtimes: dict[torch.device, Runtime] = {}


def runtime(device: Device = None) -> Runtime:
    """The runtime behind `ferry.compat` on a device, made on first use with an empty config."""
    if isinstance(device, torch.device) and device in _runtimes:
        return _runtimes[device]
    device = resolve_device(device)
    with _lock:
        if device not in _runtimes:
            _runtimes[device] = Runtime(device=device)
        return _runtimes[device]


def existing_runtimes() -> list[Runtime]:
    with _lock:
        return list(_runtimes.values())
