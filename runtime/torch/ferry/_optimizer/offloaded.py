"""Runs the user's own optimizer on the GPU, one part of its state at a time."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ferry import _C
from ferry._compile.scope import run_uncompiled
from ferry._optimizer import checks, gradients, kinds, stand_in
from ferry._optimizer.early_updates import EarlyUpdates
from ferry._optimizer.guarded_state import GuardedState
from ferry._optimizer.parts import Parts, Place, is_large
from ferry._residency.streamed_steps import move_state
from ferry.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from ferry._residency.streaming import WeightStreamer

# Copies overlap updates if the window holds many parts, but each costs a call of the optimizer.
_PARTS_IN_WINDOW = 8
_MOST_PART_BYTES = 256 << 20

# A parameter's gradients go to the optimizer that was offloaded last.
_latest_hooks: Any = WeakIdKeyDictionary()

# One call of the optimizer: a part's number, and its parameters that have a gradient.
_Turn: TypeAlias = tuple[int | None, list[torch.Tensor]]
_Blocks: TypeAlias = dict[torch.Tensor, tuple[_C.Streamer, int]]


@dataclasses.dataclass
class _Unmoved:
    """Keeps `load_state_dict` from putting a tensor on the GPU."""

    tensor: torch.Tensor


class OffloadedOptimizer:
    """What `Runtime.offload_optimizer` returns. As a context manager, it closes itself."""

    def __init__(
        self,
        runtime: _C.Runtime,
        device: torch.device,
        optimizer: torch.optim.Optimizer,
        device_budget: int | str | None,
        update_in_backward: int,
        streamers: Iterable[WeightStreamer],
    ) -> None:
        """`streamers` is read anew in each step."""
        if not isinstance(update_in_backward, int) or update_in_backward < 0:
            raise InvalidArgumentError(
                f"update_in_backward is a number of backward passes, not {update_in_backward!r}"
            )
        self._device, self._optimizer, self._streamers = device, optimizer, streamers
        self._passes = update_in_backward
        self._copies = kinds.COPIES[checks.check_optimizer(optimizer)]
        checks.check_params(self._params(), self._device, may_stream=not self._passes)
        trained = [p for p in self._params() if p.requires_grad]
        expected = sum(self._expected_bytes(trained).values())
        budget = None if device_budget is None else str(device_budget)
        native = _C.OptimizerState(runtime, expected, budget)
        self._part_bytes = min(native.device_bytes() // _PARTS_IN_WINDOW, _MOST_PART_BYTES)
        # Updates in backward hide their traffic, and compression would only add kernels.
        self._parts: Parts | None = Parts(native, {}, compresses=not self._passes)
        self._early = EarlyUpdates(optimizer, self._parts, self._passes) if self._passes else None
        streamed = sum(param.nbytes for param in trained if _C.is_streamed(param))
        window = gradients.window_for(streamed)
        # Neither has pinned anything yet, so this checks that the host has room for both.
        native = _C.OptimizerState(runtime, expected + streamed, str(window))
        self._gradients: gradients.Gradients | None = gradients.Gradients(native)
        self._param_hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._lock = threading.RLock()
        self._is_half_stepped = False
        self._guard = GuardedState(self._parts.state, self._shown)
        self._earlier_step = vars(optimizer).get("step")
        self._hooks = [
            optimizer.register_state_dict_pre_hook(lambda _: self._check_whole()),
            optimizer.register_load_state_dict_pre_hook(_before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]
        self._install_step()
        try:
            self._take_state()
            self._hook_params()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<ferry.OffloadedOptimizer of {type(self._optimizer).__name__}>"

    def __enter__(self) -> OffloadedOptimizer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def device_bytes(self) -> int:
        """The GPU memory that the state and offloaded gradients pass through."""
        if self._parts is None or self._gradients is None:
            return 0
        return self._parts.native.device_bytes() + self._gradients.native.device_bytes()

    def close(self) -> None:
        """Puts the state back on the GPU, and makes the optimizer an ordinary one again."""
        with self._lock:
            if self._parts is None:
                return
            self._check_not_early()
            self._follow_state()
            self._parts.show()
            state = self._parts.state
            moved = [
                (entry, key, value.to(param.device, copy=True))
                for param, entry in state.items()
                for key, value in entry.items()
                if is_large(value) and value.is_cpu
            ]
            for entry, key, value in moved:
                entry[key] = value
            self._optimizer.state = collections.defaultdict(dict, state)
            self._parts = self._early = self._gradients = None
            for hook in [*self._hooks, *self._param_hooks.values()]:
                hook.remove()
            # A scheduler may have wrapped the step since. That then runs the class's.
            if getattr(self._optimizer.step, "__func__", None) is self._step_function:
                del self._optimizer.step
                if self._earlier_step:
                    vars(self._optimizer)["step"] = self._earlier_step

    def _install_step(self) -> None:
        optimizer, kind = self._optimizer, type(self._optimizer)

        def step(_: object, closure: Callable[[], Any] | None = None) -> Any:
            # A scheduler that was made earlier looks for this.
            vars(optimizer)["_opt_called"] = True
            return self._step(closure)

        hooked = kind.profile_hook_step(step)

        @run_uncompiled
        @functools.wraps(kinds.plain_step(kind))
        def offloaded_step(*arguments: Any, **keywords: Any) -> Any:
            return (hooked if self._parts else kind.step)(*arguments, **keywords)

        if self._earlier_step:
            vars(offloaded_step)["_wrapped_by_lr_sched"] = True
        self._step_function = offloaded_step
        vars(optimizer)["step"] = types.MethodType(offloaded_step, optimizer)

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _check_not_early(self) -> None:
        if self._early and self._early.has_begun:
            raise Error(
                "update_in_backward has updated some of the optimizer's state; call "
                "optimizer.step() first, or load the optimizer from a checkpoint"
            )

    def _check_not_cut_short(self) -> None:
        state = self._optimizer.state
        is_half_loaded = state is not self._guard and any(
            isinstance(value, _Unmoved) for entry in state.values() for value in entry.values()
        )
        if self._is_half_stepped or is_half_loaded:
            raise Error(
                "the optimizer's last step or load was cut short, so only some of it has happened; "
                "load the model and the optimizer from a checkpoint"
            )

    def _check_whole(self) -> None:
        self._check_not_cut_short()
        self._check_not_early()

    def _blocks(self) -> _Blocks:
        """For each streamed weight, its streamer and its block there."""
        return {w: place for s in self._streamers for w, place in s._places().items()}

    def _expected_bytes(self, params: Iterable[torch.Tensor]) -> dict[torch.Tensor, int]:
        groups = self._optimizer.param_groups
        copies = {param: self._copies(group) for group in groups for param in group["params"]}
        return {param: copies.get(param, 0) * param.nbytes for param in params}

    def _in_parts(self, params: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        if not params:
            return []
        parts: list[list[torch.Tensor]] = []
        total, blocks = 0, self._blocks()
        for param, size in self._expected_bytes(params).items():
            same_block = parts and blocks.get(param) == blocks.get(parts[-1][0])
            if not same_block or (total and total + size > self._part_bytes):
                parts.append([])
                total = 0
            parts[-1].append(param)
            total += size
        return parts

    @contextlib.contextmanager
    def _shown(self) -> Iterator[None]:
        with self._lock:
            self._check_not_early()
            if self._parts:
                self._parts.show()
            yield

    def _follow_state(self) -> None:
        """Loading replaces `optimizer.state`, and so do some programs, to reset it."""
        assert self._parts
        if (given := self._optimizer.state) is not self._guard:
            self._check_not_early()
            entries, state = dict(given), self._parts.state
            self._parts.show()
            # The program may have set the old state aside, to put it back later.
            self._guard.detach()
            self._guard = GuardedState(state, self._shown)
            state.clear()
            state.update(entries)
            vars(self._optimizer)["state"] = self._guard

    def _take_state(self) -> None:
        """Hides the state, and adopts the large tensors that are not yet in a part."""
        assert self._parts
        parts = self._parts
        self._follow_state()
        parts.hide()
        loose = {p for p, entry in parts.state.items() if any(map(is_large, entry.values()))}
        # A parameter has all of its state in one part.
        for number in [n for n in parts.places if not loose.isdisjoint(parts.params_of(n))]:
            loose.update(parts.params_of(number))
            parts.give_up(number)
        for params in self._in_parts([p for p in parts.state if p in loose]):
            parts.adopt(params)

    def _after_load(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            self._is_half_stepped = True
            for param, entry in optimizer.state.items():
                for key, value in entry.items():
                    if isinstance(value, _Unmoved):
                        dtype = param.dtype if param.is_floating_point() else value.tensor.dtype
                        entry[key] = value.tensor.to(dtype)
            if self._early:
                self._early.reset()
            self._take_state()
            self._is_half_stepped = False

    def _hook_params(self) -> None:
        for param in self._params():
            wanted = self._early is not None or _C.is_streamed(param)
            if wanted and param.requires_grad and param not in self._param_hooks:
                if param in _latest_hooks:
                    _latest_hooks[param].remove()
                hook = param.register_post_accumulate_grad_hook(_hook_for(weakref.ref(self)))  # type: ignore[no-untyped-call]
                self._param_hooks[param] = _latest_hooks[param] = hook

    def _after_gradient(self, param: torch.Tensor) -> None:
        with self._lock:
            if self._gradients and _C.is_streamed(param):
                self._gradients.adopt(param)
            elif self._early and not self._is_half_stepped and self._early.is_ready(param):
                if not self._early.has_begun:
                    self._take_state()
                self._early.update_part_of(param)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._check_not_cut_short()
        with torch.enable_grad():
            loss = closure() if closure else None
        with self._lock:
            assert self._parts
            checks.check_params(self._params(), self._device, may_stream=not self._passes)
            self._hook_params()
            self._take_state()
            try:
                self._is_half_stepped = bool(self._early and self._early.has_begun)
                updated = self._early.commit() if self._early else set()
                due = [p for p in self._params() if p.grad is not None and p not in updated]
                self._update_all(self._parts, due)
                self._is_half_stepped = False
            finally:
                self._parts.show_what_is_held()
            if self._early:
                self._early.prefetch()
        return loss

    def _update_all(self, parts: Parts, due: list[torch.Tensor]) -> None:
        waiting, adopted = set(due), set(parts.adopted())
        for group in self._optimizer.param_groups:
            for param in group["params"]:
                if param in waiting and param in parts.state:
                    move_state(parts.state[param], param, group, self._device)
        blocks = self._blocks()
        work = {n: [p for p in parts.params_of(n) if p in waiting] for n in parts.places}
        work = {number: params for number, params in work.items() if params}
        # Those with no number have no state yet, or only small tensors.
        turns: list[_Turn] = [*work.items()]
        turns += [(None, some) for some in self._in_parts([p for p in due if p not in adopted])]
        later = collections.deque(_in_order(turns, blocks, parts.native.in_window()))
        for block, run in itertools.groupby([*later], lambda turn: blocks.get(turn[1][0])):
            with _C.Resident(*block, False) if block else contextlib.nullcontext():
                for number, params in run:
                    parts.native.prefetch([n for n, _ in later if n is not None])
                    gradients.prefetch(p.grad for _, some in later for p in some)
                    later.popleft()
                    if number is None:
                        self._update(params, {})
                        parts.adopt(params)
                    else:
                        parts.update(number, functools.partial(self._update, params))

    def _update(self, params: list[torch.Tensor], views: dict[Place, torch.Tensor]) -> None:
        assert self._parts
        state, twins = self._parts.state, {param: param for param in params}
        for param in params:
            if isinstance(param.grad, gradients.OffloadedGradient):
                twins[param] = param.detach()
                twins[param].grad = param.grad.clone()
        self._is_half_stepped = True
        stand_in.step(self._optimizer, twins, state, views)
        # Some optimizers leave their work in the gradient, and a fused one unscales it there.
        scaled = getattr(self._optimizer, "grad_scale", None) is not None
        for param, twin in twins.items():
            if twin is not param and (scaled or twin.grad._version):  # type: ignore[union-attr]
                param.grad.copy_(twin.grad)  # type: ignore[union-attr, arg-type]


def _in_order(turns: list[_Turn], blocks: _Blocks, in_window: list[int]) -> list[_Turn]:
    """Begins with the state that is on the GPU, and ends with the largest, which then stays there.

    Streamed weights come in between, in the order in which their blocks are prefetched.
    """
    places = {number: place for place, number in enumerate(in_window)}

    def rank(turn: _Turn) -> tuple[int, int]:
        number, params = turn
        if params[0] in blocks:
            return 1, blocks[params[0]][1]
        return (0, places[number]) if number in places else (2, sum(p.nbytes for p in params))

    return sorted(turns, key=rank)


def _hook_for(owner: weakref.ref[OffloadedOptimizer]) -> Callable[[torch.Tensor], None]:
    """A model must not keep an optimizer alive that the program has dropped."""

    @run_uncompiled
    def hook(param: torch.Tensor) -> None:
        if (alive := owner()) is not None:
            alive._after_gradient(param)

    return hook


def _before_load(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    def unmoved(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {key: _Unmoved(value) if is_large(value) else value for key, value in entry.items()}

    return state_dict | {"state": {key: unmoved(e) for key, e in state_dict["state"].items()}}
