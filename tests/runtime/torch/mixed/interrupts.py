"""Raises KeyboardInterrupt at a chosen Python line or call."""

import linecache
import sys
from pathlib import Path

import torch

import ferry
from mixed import model

# PyTorch's context managers and optimizers do not survive an interrupt themselves.
_FILES = (str(Path(ferry.__file__).parent), torch.nn.modules.module.__file__, model.__file__)


def _can_interrupt(frame, event):
    if event == "call":
        # Python gives no context manager a way to guard the start of its own exit.
        return frame.f_code.co_name != "__exit__"
    if event != "line":
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
    # A `with` line is traced again just before the exit, where no signal is delivered.
    return not line.startswith("with ") and frame.f_code.co_name != "__exit__"


def run(function, interrupt_at=None):
    """Returns how many moments passed, and where `function` was interrupted if it was."""
    moments, place = 0, None

    def trace(frame, event, argument):
        nonlocal moments, place
        if not frame.f_code.co_filename.startswith(_FILES):
            return None
        if _can_interrupt(frame, event):
            if moments == interrupt_at:
                place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
                raise KeyboardInterrupt  # This also ends the tracing.
            moments += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        if place is None:
            raise
    finally:
        sys.settrace(before)
    return moments, place
