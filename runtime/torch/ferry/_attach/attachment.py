"""The hooks that put a model's forward passes under a runtime."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ferry import _config, _tree
from ferry._attach import allocator, graphs, structure
from ferry._attach.block_hooks import BlockHooks
from ferry._attach.hook import Hook
from ferry._attach.names import Names
from ferry._attach.placement import Placement
from ferry._attach.room import Room
from ferry._attach.targets import Targets
from ferry._compile import scope as compile_scope
from ferry._config import Config
from ferry._optimizer.offloaded import OffloadedOptimizer
from ferry._residency.streaming import WeightStreamer
from ferry._runtime import Runtime
from ferry._saved_tensors.hooks import SavedTensors
from ferry._saved_tensors.recompute import is_replaying
from ferry.errors import Error, InvalidArgumentError

# Every module is hooked for so many passes, to give each operation its module's name.
_NAMED_PASSES = 2
# By this pass a step has been timed.
_TIMED_PASS = 5
# So often, a pass is managed however much room it has. After those, and after the passes whose
# number is a power of two, the model's buffers and the statistics are read again.
_REFRESH_EVERY = 256

_attached: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Attachment]]
_attached = weakref.WeakKeyDictionary()


def attach(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    memory_limit: int | str | None = "auto",
    config: Config = "",
) -> Attachment:
    """Makes `model`'s training step fit its GPU in the least time, with the same results.

    Ferry keeps, compresses, offloads or recomputes each tensor that forward saves for backward.
    The training loop does not change. Attaching to a model again replaces the earlier attachment.

    Args:
        model: It may be wrapped by DDP, FSDP2 or peft, and moved to its GPU later.
        optimizer: With it, Ferry also takes optimizer state, gradients and weights off the GPU if
            they do not fit. The model may then stay on the CPU, and be given batches on the GPU.
        memory_limit: The most GPU memory to have allocated at any point of a step: bytes, a size
            such as "20GiB", or a share of the card such as "90%". "auto" is `device.memory_limit`
            of the config, or else what the process can get. None adds no limit to the config.
        config: Further settings, as `Runtime` takes them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise InvalidArgumentError(
            "a TorchScript module takes no hooks; attach to an ordinary module that calls it, "
            "such as torch.nn.Sequential(model)"
        )
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"attach's second argument is an optimizer, not {optimizer!r}; "
            "give a limit as memory_limit=..."
        )
    config = _config.with_memory_limit(config, memory_limit)
    attachment = Attachment(model, optimizer, config, memory_limit is not None)
    if model in _attached and (earlier := _attached[model]()):
        earlier.close()
    graphs.keep_hooks_out_of_graphs(model)
    _attached[model] = weakref.ref(attachment)
    return attachment


class _Thread(threading.local):
    """The pass that a thread has open, if any."""

    context: SavedTensors | None = None
    opener: object = None
    is_managed = False


class Attachment:
    """What `ferry.attach` returns. As a context manager, it closes itself."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        config: Config,
        is_limited: bool,
    ) -> None:
        self._model, self._optimizer, self._config = model, optimizer, config
        self._is_limited = is_limited
        self._placement = Placement()
        self._to_place = optimizer if is_limited else None
        self._start(structure.device_of(model.parameters()))
        self._place()
        self._thread = _Thread()
        self._passes = 0
        self._closed = self._checkpoints = self._advised = False
        self._hooks: list[RemovableHandle] = []
        self._add_hooks()
        self._names = Names(model, self._set_name)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {self._runtime.device}"
        return f"<ferry.Attachment to {type(self._model).__name__}, {state}>"

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def runtime(self) -> Runtime:
        """For statistics and profiles. Moving the model to another device replaces it."""
        return self._runtime

    @property
    def streamer(self) -> WeightStreamer | None:
        """What streams the weights that do not fit, if there are any. `close` leaves it open."""
        return self._placement.streamer

    @property
    def offloaded_optimizer(self) -> OffloadedOptimizer | None:
        """The same for the optimizer's state."""
        return self._placement.optimizer

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Manages all that runs inside it, such as a loss that is computed outside the model."""
        if self._closed:
            raise Error("this attachment is closed; call ferry.attach again")
        opener = object()
        try:
            self._enter(opener)
            yield
        finally:
            self._leave(opener)

    def close(self) -> None:
        """Removes the hooks. A backward pass that is still to come works as before."""
        if not self._closed:
            graphs.restore_class(self._model)
        self._closed = True
        while self._hooks:
            self._hooks.pop().remove()
        self._blocks.close()
        self._names.close()
        self._leave(self._thread.opener)

    def _add_hooks(self) -> None:
        blocks = dict(structure.blocks(self._model))
        for module in structure.entry_points(self._model, blocks):
            self._hooks += [
                module.register_forward_pre_hook(
                    Hook(self._enter, opens_pass=module is self._model),
                    prepend=True,
                    with_kwargs=True,
                ),
                module.register_forward_hook(Hook(self._leave), always_call=True),
            ]
        self._blocks = BlockHooks(blocks, self._enter_block, self._leave_blocks)

    def _enter(self, opener: object, *inputs: Any) -> None:
        thread = self._thread
        # Ctrl-C skips a module's forward hooks, and so leaves its pass open.
        self._leave(opener)
        if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
            # An evaluation may be the first call of a model that is still on the CPU.
            if self._to_place is not None:
                self._follow_device(inputs)
            return
        if thread.opener is None:
            has_room = self._prepare(inputs)
            thread.opener, thread.is_managed = opener, False
            if not has_room or self._passes % _REFRESH_EVERY == 0:
                self._manage()
                if thread.is_managed and self._passes.bit_count() == 1:
                    self._targets.survey.begin()
            elif self._runtime._policy.runs_graphs():
                # With no hooks, graphs would have to be compiled again.
                self._open(self._resting)
                self._blocks.thin_out()
        if isinstance(opener, nn.Module):
            if not self._room.suffices_for(opener, inputs):
                self._manage()
            if thread.is_managed:
                self._targets.note_batch(opener, inputs)
            if self._passes <= _NAMED_PASSES:
                self._room.note_managed(opener, inputs)

    def _manage(self) -> None:
        """Puts the rest of the open pass under the runtime."""
        thread = self._thread
        if thread.is_managed:
            return
        self._blocks.restore()
        if thread.context is not None and compile_scope.current() is not None:
            self._exit()
        thread.is_managed = thread.context is None and self._open(self._context)

    def _manage_open_pass(self) -> None:
        if self._thread.opener is not None:
            self._manage()

    def _open(self, context: SavedTensors) -> bool:
        autograd: Any = torch._C._autograd
        # Under the program's own saved-tensor hooks, or torch.func, Ferry stands back.
        if not autograd._saved_tensors_hooks_is_enabled() or (
            autograd._top_saved_tensors_default_hooks(False)
        ):
            return False
        self._thread.context = context
        context.__enter__()
        return True

    def _exit(self) -> None:
        """Wherever Ctrl-C cuts this or `_open` short, the next call finishes it."""
        context = self._thread.context
        try:
            if context is not None and context._saver.is_entered():
                context.__exit__(*sys.exc_info())
        finally:
            if context is None or not context._saver.is_entered():
                self._thread.context = None

    def _leave(self, opener: object, *_: Any) -> None:
        thread = self._thread
        if self._targets.survey.is_open and thread.opener is not None:
            self._targets.survey.leave_module()
        if thread.opener is not opener:
            return
        try:
            self._exit()
        finally:
            if thread.context is None:
                thread.opener = None
        self._room.end_pass()
        self._targets.end_pass()

    def _start(self, device: torch.device) -> None:
        runtime = Runtime(self._config, device)
        expands = device.type == "cuda" and self._is_limited and allocator.avoid_fragmentation()
        self._cache = allocator.Cache(device) if expands else None
        parts = runtime.saved_tensors(self._model), Room(runtime), Targets(runtime)
        runtime._before_scope = weakref.WeakMethod(self._manage_open_pass)
        self._resting = runtime.saved_tensors()
        self._resting._saver.rest()
        self._runtime, (self._context, self._room, self._targets) = runtime, parts

    def _place(self) -> None:
        if self._to_place is None or self._runtime.device.type == "cpu":
            return
        with torch.inference_mode(False), torch.no_grad():
            self._placement.place(self._runtime, self._model, self._to_place)
        self._context = self._runtime.saved_tensors(self._model)
        self._to_place = None

    def _follow_device(self, inputs: Any) -> None:
        first = next(self._model.parameters(), None)
        device = self._runtime.device
        if device.type == "cpu" or not (first is None or first.is_cpu or first.device == device):
            now = structure.device_of([*self._model.parameters(), *_tree.tensors(inputs)])
            if now != device:
                self._start(now)
        self._place()

    def _prepare(self, inputs: Any) -> bool:
        """Keeps up with the model before a pass. Returns whether that has room to spare."""
        self._follow_device(inputs)
        runtime = self._runtime
        if runtime.device.type == "cpu":
            runtime._policy.set_host_bytes(structure.lasting_bytes(self._model, self._optimizer))

        self._passes += 1
        if self._cache is not None:
            self._cache.fill_after_retries(runtime._policy.allocator_retries(), self._room.limit)
        in_use = runtime._policy.in_use()
        self._targets.begin_pass(in_use)
        done = self._passes - 1
        if done.bit_count() == 1 or done % _REFRESH_EVERY == 0:
            self._context = runtime.saved_tensors(self._model)
            runtime._policy.room()  # This settles the limit.
            stats = runtime.stats()
            target = self._targets.update(self._model, stats)
            self._room.update(stats["saved_tensors"])
            if runtime._policy.runs_graphs() and target != self._resting._target:
                self._room.forget()
                # Now, or the next step could be refused for what the old graphs needed.
                runtime._policy.note_compilation()
            self._context._target = self._resting._target = target
            if done >= _TIMED_PASS - 1:
                self._placement.review(stats)
        if self._passes > _NAMED_PASSES:
            self._names.close()
        else:
            self._names.begin_pass()
        if self._checkpoints and not self._advised and self._passes >= _TIMED_PASS:
            self._advise_against_checkpointing()
        return self._room.begin_pass(in_use)

    def _set_name(self, name: str, starts_block: bool = False) -> None:
        # A block that runs forward during backward is being checkpointed.
        if torch._C._current_graph_task_id() != -1:
            self._checkpoints |= starts_block and not is_replaying.get()
        elif self._thread.is_managed and (context := self._thread.context) is not None:
            context._saver.set_name(name, starts_block)

    def _enter_block(self, name: str, is_watched: bool, arguments: Any) -> None:
        if self._targets.survey.is_open and self._is_in_forward():
            self._targets.survey.enter_block(arguments)
        self._begin_block(name, is_watched)

    def _leave_blocks(self, name: str, is_watched: bool, _: Any) -> None:
        if self._targets.survey.is_open and self._is_in_forward():
            self._targets.survey.leave_blocks()
        self._begin_block(name, is_watched)

    def _is_in_forward(self) -> bool:
        return self._thread.opener is not None and torch._C._current_graph_task_id() == -1

    def _begin_block(self, name: str, is_watched: bool) -> None:
        thread = self._thread
        if thread.opener is not None and not self._room.remains(name, is_watched):
            self._manage()
        if thread.is_managed or thread.opener is None:
            self._set_name(name, True)

    def _advise_against_checkpointing(self) -> None:
        self._advised = True
        stats = self._runtime.stats()["saved_tensors"]
        gain = "the time of one forward pass"
        if stats["step_ns"] > 0:
            gain = (
                f"{stats['forward_ns'] / 1e6:.1f} ms of each {stats['step_ns'] / 1e6:.1f} ms "
                f"({stats['forward_ns'] / stats['step_ns']:.0%})"
            )
        warnings.warn(
            "the model uses gradient checkpointing, and Ferry manages only what that saves. "
            f"Turning it off would gain up to {gain}: Ferry would then recompute only as much "
            "as the memory limit calls for.",
            stacklevel=2,
        )
