"""Gives each operation of the first passes the name of its module."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ferry._attach.hook import Hook

_open: weakref.WeakSet[Names] = weakref.WeakSet()


def _before_compiling(_: object) -> None:
    for names in list(_open):
        names.leave_running_module()


def _watch_compiler() -> None:
    """`torch.compiler.reset()` drops the compiler's callbacks."""
    if "torch._dynamo" in sys.modules:
        handler = torch._dynamo.callback.callback_handler
        if _before_compiling not in handler.start_callbacks:
            handler.register_start_callback(_before_compiling)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[str, nn.Module]] = []


class Names:
    """Hooks on every module, which tell `set_name` the innermost one that is running."""

    def __init__(self, model: nn.Module, set_name: Callable[[str], None]) -> None:
        self._model, self._set_name, self._running = model, set_name, _Running()
        self._hooks = {
            module: (
                module.register_forward_pre_hook(Hook(self._push, name)),
                module.register_forward_hook(Hook(self._pop)),
            )
            for name, module in model.named_modules()
            if not isinstance(module, torch.jit.ScriptModule)
        }
        _open.add(self)
        _watch_compiler()

    def begin_pass(self) -> None:
        self._running.modules.clear()  # Ctrl-C may have left some.
        _watch_compiler()

    def close(self) -> None:
        _open.discard(self)
        while self._hooks:
            self._unhook(next(iter(self._hooks)))

    def leave_running_module(self) -> None:
        """Unhooks what the compiler may be about to trace, or it would guard on the hooks for good.

        That is all below the running module and below others of its class, which share its graph.
        """
        if running := self._running.modules:
            kind = type(running[-1][1])
            for outer in [module for module in self._model.modules() if type(module) is kind]:
                for module in [*outer.modules()][1:]:
                    self._unhook(module)

    def _unhook(self, module: nn.Module) -> None:
        for hook in self._hooks.pop(module, ()):
            hook.remove()

    def _push(self, name: str, module: nn.Module, *_: Any) -> None:
        self._running.modules.append((name, module))
        self._set_name(name)

    def _pop(self, *_: Any) -> None:
        running = self._running.modules
        del running[-1:]
        self._set_name(running[-1][0] if running else "")
