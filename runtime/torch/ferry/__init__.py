"""Ferry makes a training step fit its GPU in the least time, without changing one bit.

ferry.attach(model)
model(x).loss.backward()
"""

import pkgutil

from ferry._version import __version__  # isort: skip  # Comes first: it checks PyTorch's version.

from ferry._attach.attachment import Attachment, attach
from ferry._buffers.buffers import Buffers, MemoryBuffer, RingMemBuffer
from ferry._buffers.flat_buffers import Bucket, ParamAndGradBuffer
from ferry._loader.token_loader import BatchSize, TokenBatch, TokenLoader, token_fields
from ferry._loader.token_source import TokenShard, TokenSource
from ferry._optimizer.offloaded import OffloadedOptimizer
from ferry._readback import Future, Readback, Result
from ferry._residency.moves import Checkpoint
from ferry._residency.streaming import WeightStreamer
from ferry._runtime import Runtime
from ferry._saved_tensors.hooks import SavedTensors
from ferry._saved_tensors.recompute import recompute
from ferry._staging.batches import Batches
from ferry._staging.slots import Slot
from ferry._staging.staging import Field, Staging
from ferry.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
)

# A monorepo's py_proto_library puts ferry.runtime.proto in another folder named ferry.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Attachment",
    "BatchSize",
    "Batches",
    "Bucket",
    "Buffers",
    "Checkpoint",
    "DeadlineExceededError",
    "Error",
    "Field",
    "Future",
    "InvalidArgumentError",
    "MemoryBuffer",
    "NotFoundError",
    "OffloadedOptimizer",
    "OutOfMemoryError",
    "ParamAndGradBuffer",
    "Readback",
    "Result",
    "RingMemBuffer",
    "Runtime",
    "SavedTensors",
    "Slot",
    "Staging",
    "TokenBatch",
    "TokenLoader",
    "TokenShard",
    "TokenSource",
    "WeightStreamer",
    "__version__",
    "attach",
    "recompute",
    "token_fields",
]
