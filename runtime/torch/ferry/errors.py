"""What Ferry raises. Each class is also the built-in or PyTorch error of its kind."""

import torch


class Error(RuntimeError):
    """Any failure that Ferry reports."""


class InvalidArgumentError(Error, ValueError):
    """A config, tensor or file that Ferry cannot take."""


class NotFoundError(Error, FileNotFoundError):
    """A file or a name that does not exist."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """The device, the pinned pool or a buffer has no room."""


class DeadlineExceededError(Error, TimeoutError):
    """A wait timed out. It may be repeated."""


# By FerryCode.
_CLASSES: dict[int, type[Error]] = {
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    8: OutOfMemoryError,
    11: InvalidArgumentError,
}


def _from_status(code: int, message: bytes) -> Error:
    return _CLASSES.get(code, Error)(message.decode(errors="backslashreplace"))
