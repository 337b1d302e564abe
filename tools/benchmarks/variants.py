"""The ways of holding saved tensors that the PyTorch benchmark compares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint
from workloads import Workload

import ferry

HELP = """\
A variant is NAME[=VALUE][+OPTION...], such as `ferry=0.5+lossless+marks`.

  none               no hooks
  ferry=F            a budget of F times the distinct activations; a list such as
                     `ferry=0.75,0.5` gives several variants; `ferry` alone has no limit
  recompute=K        torch.utils.checkpoint on K layers, or on `all`
  save_on_cpu        PyTorch's own offload, into pinned memory
  trl                TRL's OffloadActivations
  MODULE:CALLABLE=F  any peer, as for --peer

  +lossless          Ferry may compress
  +marks             the norms and activation functions are marked with ferry.recompute
  +checkpoint        every layer is checkpointed, so only the layers' inputs are saved
  +offload           with +checkpoint: Ferry sends those inputs to the host, whatever the budget
  +varying           the sequence length changes at every step
"""
_FERRY_OPTIONS = {"lossless", "marks", "offload"}
_OPTIONS = _FERRY_OPTIONS | {"checkpoint", "varying"}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A variant, as named on the command line."""

    name: str
    value: str = ""
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "+".join([f"{self.name}={self.value}" if self.value else self.name, *self.options])

    @property
    def family(self) -> str:
        """What the points on one curve share."""
        return str(dataclasses.replace(self, value=""))

    @property
    def baseline(self) -> Spec:
        """The variant without hooks that does the same work."""
        return Spec("none", options=("varying",) if "varying" in self.options else ())


def parse(text: str) -> list[Spec]:
    head, *options = text.split("+")
    name, _, values = head.partition("=")
    if name not in ("none", "ferry", "recompute", "save_on_cpu", "trl") and ":" not in name:
        raise ValueError(f'there is no variant "{name}"')
    for option in options:
        if option not in _OPTIONS or (option in _FERRY_OPTIONS and name != "ferry"):
            raise ValueError(f'"{name}" has no option "{option}"')
    if "offload" in options and "checkpoint" not in options:
        raise ValueError("+offload moves the inputs of checkpointed layers; add +checkpoint")
    for value in values.split(","):
        if name == "recompute" and not (value.isdigit() or value == "all"):
            raise ValueError(f'recompute takes a number of layers or "all", not "{value}"')
        if value and name in ("none", "save_on_cpu", "trl"):
            raise ValueError(f'"{name}" takes no value')
        if value and name != "recompute" and not 0 <= float(value) < float("inf"):
            raise ValueError(f"{value} is not a share of the activations")
    return [Spec(name, value, tuple(sorted(options))) for value in values.split(",")]


class Variant:
    """A variant on one workload. Its hooks, and what they learn, last for as long as it does."""

    def __init__(
        self, spec: Spec, workload: Workload, activation_bytes: int, config: dict[str, Any]
    ) -> None:
        self.spec, self._workload = spec, workload
        self.runtime: ferry.Runtime | None = None
        self.budget: int | None = None
        if spec.value and spec.name != "recompute":
            self.budget = int(float(spec.value) * activation_bytes)
        self.hooks = self._make_hooks(json.loads(json.dumps(config)))

    def _make_hooks(self, config: dict[str, Any]) -> Callable[[], AbstractContextManager[Any]]:
        name = self.spec.name
        if name == "ferry":
            return self._make_ferry(config)
        if name == "save_on_cpu":
            on_gpu = self._workload.device.type == "cuda"
            return lambda: torch.autograd.graph.save_on_cpu(pin_memory=on_gpu)
        if name == "trl":
            importlib.import_module("accelerate").PartialState()
            trl = importlib.import_module("trl.models.activation_offloading").OffloadActivations()
            trl.update_model_params(self._workload.model)
            return lambda: trl
        return self._make_peer() if ":" in name else contextlib.nullcontext

    def _make_ferry(self, config: dict[str, Any]) -> Callable[[], AbstractContextManager[Any]]:
        section = config.setdefault("saved_tensors", {})
        section["device_budget"] = "unlimited" if self.budget is None else str(self.budget)
        if "lossless" in self.spec.options:
            section["compression"] = "LOSSLESS"
        runtime = self.runtime = ferry.Runtime(config, self._workload.device)
        return lambda: runtime.saved_tensors(self._workload.parameters)

    def _make_peer(self) -> Callable[[], AbstractContextManager[Any]]:
        module, _, name = self.spec.name.partition(":")
        peer = getattr(importlib.import_module(module), name)
        arguments: list[Any] = [self._workload.parameters, self.budget or 0]
        count = len(inspect.signature(peer).parameters)
        return functools.partial(peer, *arguments[:count])

    def _checkpoint(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.runtime and "offload" in self.spec.options:
                stack.enter_context(self.runtime.scope("layer", "offload"))
            return torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Changes the model as this variant needs, and then back."""
        workload, spec = self._workload, self.spec
        count = len(workload.layers) if "checkpoint" in spec.options or spec.value == "all" else 0
        if spec.name == "recompute" and spec.value != "all":
            count = max(count, int(spec.value))
        marked = workload.cheap_modules() if "marks" in spec.options else []
        for layer in workload.layers[:count]:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = self._checkpoint
        for module in marked:
            ferry.recompute(module)
        try:
            yield
        finally:
            for layer in workload.layers:
                layer.gradient_checkpointing = False
            for module in marked:
                del module.forward

    def length(self, step: int) -> int | None:
        """The sequence length of a step: between half and all of the workload's, if it varies."""
        if "varying" not in self.spec.options:
            return None
        full = self._workload.tokens.shape[1]
        return int(full - full * (step * 0.381966 % 1) / 2)
