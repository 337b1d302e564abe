"""What the tests share."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

import ferry

ROOT = Path(__file__).resolve().parents[3]
# Arguments with which ferry.attach can keep nothing on the device.
ZERO_BUDGET = {
    "memory_limit": None,
    "config": {"saved_tensors": {"device_budget": "0", "recompute": "AUTO"}},
}


def runtime(device, budget="unlimited", **saved_tensors):
    config = {"saved_tensors": {"device_budget": str(budget), **saved_tensors}}
    return ferry.Runtime(config, device)


def saved_stats(rt):
    return rt.stats()["saved_tensors"]


def recomputed_names(rt):
    """The recorded operations that backward has run again, as "module: operation"."""
    return {entry["name"] for entry in saved_stats(rt)["recomputed"]}


def await_plan(rt):
    """Waits for the device and the planner, as writing a profile does."""
    with tempfile.TemporaryDirectory() as folder:
        rt.write_profile(Path(folder, "profile.pb"))


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).cpu()


def assert_same_bits(actual, expected):
    assert len(actual) == len(expected)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if a is None or e is None:
            assert a is e, f"tensor {index}"
            continue
        assert (a.dtype, a.shape) == (e.dtype, e.shape), f"tensor {index}"
        assert torch.equal(bits(a), bits(e)), f"tensor {index} differs"


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def delay(device, milliseconds=20):
    """Keeps the current stream busy, so that a missing wait shows."""
    if device.type == "cuda":
        torch.cuda._sleep(int(milliseconds * 2e6))
    elif device.type == "sim":
        torch.sim.delay()


def new_stream(device):
    """A stream that is ordered against no other. On the CPU it stands for nothing."""
    return torch.get_device_module(device).Stream()


def current_stream(device):
    return torch.get_device_module(device).current_stream()


def on_stream(device, stream):
    """A context in which `stream` is current."""
    return torch.get_device_module(device).stream(stream)


def synchronize(device):
    torch.get_device_module(device).synchronize()


def pinned(tensor, device):
    """A copy in pinned memory, or on the CPU an ordinary one."""
    return tensor.clone() if device.type == "cpu" else tensor.clone().pin_memory()


def python_command(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def run(command, **environment):
    """Returns what a program printed, which must succeed."""
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
