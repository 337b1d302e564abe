"""Ferry moves a trainer's bytes between host and GPU without changing one bit.

rt = ferry.Runtime('saved_tensors { device_budget: "8GiB" }')
with rt.saved_tensors(resident=model.parameters()):
    loss = model(x)
loss.backward()
"""

from ferry._version import __version__  # isort: skip  # Comes first: it checks PyTorch's version.

from ferry._readback import Future, Readback, Result
from ferry._recompute import recompute
from ferry._runtime import Runtime
from ferry._saved_tensors import SavedTensors
from ferry._staging import Field, Staging
from ferry.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
)

__all__ = [
    "DeadlineExceededError",
    "Error",
    "Field",
    "Future",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfMemoryError",
    "Readback",
    "Result",
    "Runtime",
    "SavedTensors",
    "Staging",
    "__version__",
    "recompute",
]
