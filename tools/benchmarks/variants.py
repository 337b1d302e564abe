"""The ways of holding saved tensors that the PyTorch benchmark compares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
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
  selective=N        selective checkpointing, which keeps attention and every Nth matmul
  compile=B          torch.compile on each layer, with an activation_memory_budget of B
  save_on_cpu        PyTorch's own offload, into pinned memory
  trl                TRL's OffloadActivations
  MODULE:CALLABLE=F  any peer, as for --peer

  +lossless          Ferry may compress
  +marks             the norms and activation functions are marked with ferry.recompute
  +checkpoint        every layer is checkpointed, so only the layers' inputs are saved
  +offload           with +checkpoint: Ferry sends those inputs to the host, whatever the budget
  +varying           the sequence length changes at every step
"""
_NAMES = {"none", "ferry", "recompute", "selective", "compile", "save_on_cpu", "trl"}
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
    if name not in _NAMES and ":" not in name:
        raise ValueError(f'there is no variant "{name}"')
    for option in options:
        if option not in _OPTIONS or (option in _FERRY_OPTIONS and name != "ferry"):
            raise ValueError(f'"{name}" has no option "{option}"')
    if "offload" in options and "checkpoint" not in options:
        raise ValueError("+offload moves the inputs of checkpointed layers; add +checkpoint")
    for value in values.split(","):
        if name == "recompute" and not (value.isdigit() or value == "all"):
            raise ValueError(f'recompute takes a number of layers or "all", not "{value}"')
        if name == "selective" and not (value.isdigit() and int(value) > 0):
            raise ValueError(f'selective takes a positive whole number, not "{value}"')
        if value and name in ("none", "save_on_cpu", "trl"):
            raise ValueError(f'"{name}" takes no value')
        if value and name != "recompute" and not 0 <= float(value) < float("inf"):
            raise ValueError(f"{value} is not a share of the activations")
    return [Spec(name, value, tuple(sorted(options))) for value in values.split(",")]


def _compiler(budget: float, device: torch.device) -> Callable[..., Any]:
    """A new back end each time, so that variants do not share their compiled graphs."""
    backend = torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")
    settings = importlib.import_module("torch._functorch.config")

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        with settings.patch(activation_memory_budget=budget):
            return backend(graph, inputs)

    return compile_graph


def _selective_contexts(every: int) -> Any:
    matmuls = {False: itertools.count(), True: itertools.count()}

    def keeps(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> bool:
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return next(matmuls[context.is_recompute]) % every == 0
        return "scaled_dot_product" in str(operator)

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(keeps)  # type: ignore[no-untyped-call]


class Variant:
    """A variant on one workload. Its hooks, and what they learn, last for as long as it does."""

    def __init__(
        self, spec: Spec, workload: Workload, activation_bytes: int, config: dict[str, Any]
    ) -> None:
        self.spec, self._workload = spec, workload
        self.runtime: ferry.Runtime | None = None
        self.budget: int | None = None
        if spec.value and spec.name not in ("recompute", "selective", "compile"):
            self.budget = int(float(spec.value) * activation_bytes)
        self.hooks = self._make_hooks(json.loads(json.dumps(config)))
        self._forwards: dict[Any, Callable[..., Any]] = {}
        if spec.name == "compile":
            backend = _compiler(float(spec.value or 1), workload.device)
            for layer in workload.layers:
                self._forwards[layer] = torch.compile(layer.forward, backend=backend, dynamic=False)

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
            options: dict[str, Any] = {"use_reentrant": False}
            if self.spec.name == "selective":
                options["context_fn"] = functools.partial(_selective_contexts, int(self.spec.value))
            return torch.utils.checkpoint.checkpoint(layer, *inputs, **options)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Changes the model as this variant needs, and then back."""
        workload, spec = self._workload, self.spec
        whole = "checkpoint" in spec.options or spec.value == "all" or spec.name == "selective"
        count = len(workload.layers) if whole else 0
        if spec.name == "recompute" and spec.value != "all":
            count = max(count, int(spec.value))
        marked = workload.cheap_modules() if "marks" in spec.options else []
        for layer in workload.layers[:count]:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = self._checkpoint
        for module in marked:
            ferry.recompute(module)
        for layer, forward in self._forwards.items():
            layer.forward = forward
        try:
            yield
        finally:
            for layer in workload.layers:
                layer.gradient_checkpointing = False
            for module in [*marked, *self._forwards]:
                del module.forward

    def length(self, step: int) -> int | None:
        """The sequence length of a step: between half and all of the workload's, if it varies."""
        if "varying" not in self.spec.options:
            return None
        full = self._workload.tokens.shape[1]
        return int(full - full * (step * 0.381966 % 1) / 2)
