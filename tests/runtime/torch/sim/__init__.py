"""PyTorch's "sim" device: a stand-in for a GPU that finds stream races. See docs/sim.md.

Importing this module registers the device, and the module itself as `torch.sim`. Import it
before `ferry`, which then runs on the variant of libferry.so that has the device.
"""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch

LIBRARY = Path(__file__).resolve().parents[4] / "bazel-bin/tests/runtime/torch/sim/libferry.so"

if "ferry" in sys.modules:
    raise ImportError("import sim before ferry")
if not LIBRARY.exists():
    raise ImportError(f"there is no {LIBRARY}; runtime/torch/run_tests builds it")

_library = ctypes.CDLL(str(LIBRARY))
_library.FerrySimTakeRaces.restype = ctypes.c_char_p
_library.FerrySimForcedWaits.restype = ctypes.c_size_t
torch.utils.rename_privateuse1_backend("sim")
_library.FerrySimRegister()


def delay():
    """Holds back the current stream's later work until the host waits for it."""
    _library.FerrySimDelay()


def forced_waits():
    """How often the host has waited for work that `delay` held back."""
    return _library.FerrySimForcedWaits()


def take_races():
    """Returns the races found since the last call, those that nothing could raise included."""
    return _library.FerrySimTakeRaces().decode().splitlines()


# What PyTorch expects of a device's module, with the meanings of torch.cuda.


class Stream(torch.Stream):
    @property
    def cuda_stream(self):
        """The native handle, under the name by which Ferry asks a GPU's stream for it."""
        return self.stream_id


def current_stream(device=None):
    now = torch.accelerator.current_stream()
    return Stream(stream_id=now.stream_id, device_index=0, device_type=now.device_type)


Event = torch.Event
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
default_generators = (torch.ops.sim.default_generator(),)
_initialized = True


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Until PyTorch has called this, its `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def is_current_stream_capturing():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    torch.accelerator.set_device_index(device)


def device(device):
    return contextlib.nullcontext()


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    try:
        set_stream(stream or before)
        yield
    finally:
        set_stream(before)


def default_stream(device=None):
    return _default_stream


def manual_seed(seed):
    default_generators[0].manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return default_generators[0].get_state()


def set_rng_state(state, device=None):
    default_generators[0].set_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


torch._register_device_module("sim", sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_default_stream = current_stream()
