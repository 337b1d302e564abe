"""What Ferry raises. Each class is also the built-in or PyTorch error of its kind."""

import errno
import os

import torch


class Error(RuntimeError):
    """Any failure that Ferry reports."""


class InvalidArgumentError(Error, ValueError):
    """A config, tensor or file that Ferry cannot take."""


class NotFoundError(Error, FileNotFoundError):
    """A file or a name that does not exist."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """The device, the pinned pool or a buffer has no room. Batch-size finders recognise it."""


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


# Accelerate, Lightning, Composer and others know the error by these words, not by its class.
_FINDERS_LOOK_FOR = "CUDA out of memory. "
# A full disk, or no more files or threads, has the same code, and a smaller batch does not help.
_NOT_MEMORY = [
    os.strerror(number)
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN)
]


def _from_status(code: int, message: bytes) -> Error:
    kind = _CLASSES.get(code, Error)
    text = message.decode(errors="backslashreplace")
    if kind is OutOfMemoryError and not any(
        words in text for words in (_FINDERS_LOOK_FOR, *_NOT_MEMORY)
    ):
        text += f" (Treat this like {_FINDERS_LOOK_FOR}A smaller batch may fit.)"
    return kind(text)
