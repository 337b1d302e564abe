"""The ways of holding saved tensors that the PyTorch benchmark compares."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint
from specs import Spec
from workloads import Workload

import ferry

Hooks = Callable[[], AbstractContextManager[Any]]


def _mark_products(joint: torch.fx.GraphModule, inputs: object) -> torch.fx.GraphModule:
    """PyTorch offloads only what is marked. These are the dearest to recompute."""
    for node in joint.graph.nodes:
        if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            for marked in (node, *node.users):
                marked.meta["should_offload"] = True
    return joint


def _compiler(spec: Spec, device: torch.device) -> Callable[..., Any]:
    """A new back end each time, so that variants do not share their compiled graphs."""
    backend = torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")
    settings = importlib.import_module("torch._functorch.config")

    choices: dict[str, Any] = {}
    if spec.name == "compile":
        choices["activation_memory_budget"] = float(spec.value or 1)
    if "own_offload" in spec.options:
        # Its option for a separate stream does not compile in PyTorch 2.11.
        choices |= {"enable_activation_offloading": True, "joint_custom_pass": _mark_products}
    # Each variant adds a graph to the same functions.
    torch._dynamo.config.recompile_limit = 256

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        with settings.patch(choices):
            return backend(graph, inputs)

    return compile_graph


@functools.cache
def _is_always_kept(operator: Any) -> bool:
    names = ("scaled_dot_product", "grouped_mm", "aten.convolution.")
    return any(name in str(operator) for name in names)


def _selective_contexts(every: int) -> Any:
    matmuls = {False: itertools.count(), True: itertools.count()}

    def keeps(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> bool:
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return next(matmuls[context.is_recompute]) % every == 0
        return _is_always_kept(operator)

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(keeps)  # type: ignore[no-untyped-call]


def _inputs_on_cpu() -> torch.autograd.graph.saved_tensors_hooks:
    """PyTorch's `save_on_cpu`, but keeping strides, without which convolutions would be slower."""

    def pack(tensor: torch.Tensor) -> tuple[torch.device, torch.Tensor]:
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return tensor.device, host.copy_(tensor)

    def unpack(packed: tuple[torch.device, torch.Tensor]) -> torch.Tensor:
        device, host = packed
        return host.to(device, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class Variant:
    """A variant on one workload. Its hooks, and what they learn, last until it is closed.

    Args:
        budget: The bytes that saved tensors may hold, for Ferry and the peers that take a budget.
        memory_limit: For `ferry.attach`.
    """

    def __init__(
        self,
        spec: Spec,
        workload: Workload,
        config: dict[str, Any],
        budget: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self.spec, self.budget, self.memory_limit = spec, budget, memory_limit
        # The hooks of ferry.attach stay on the modules while the baseline takes its turns.
        self.workload = workload.twin() if spec.name == "attach" else workload
        self.runtime: ferry.Runtime | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self._cleanup = contextlib.ExitStack()
        self._forwards = self._make_forwards()
        self.hooks = self._make_hooks(copy.deepcopy(config))

    def close(self) -> None:
        self.graph = None
        self._cleanup.close()

    def _make_hooks(self, config: dict[str, Any]) -> Hooks:
        name = self.spec.name
        if self.spec.is_ferry:
            return self._make_ferry(config)
        if name == "save_on_cpu":
            on_gpu = self.workload.device.type == "cuda"
            return lambda: torch.autograd.graph.save_on_cpu(pin_memory=on_gpu)
        if name == "trl":
            importlib.import_module("accelerate").PartialState()
            trl = importlib.import_module("trl.models.activation_offloading").OffloadActivations()
            trl.update_model_params(self.workload.model)
            return lambda: trl
        return self._make_peer() if ":" in name else contextlib.nullcontext

    def _make_ferry(self, config: dict[str, Any]) -> Hooks:
        spec, workload = self.spec, self.workload
        section = config.setdefault("saved_tensors", {})
        if self.memory_limit is None:
            section["device_budget"] = "unlimited" if self.budget is None else str(self.budget)
            if spec.recomputes_automatically:
                section["recompute"] = "AUTO"
        if "lossless" in spec.options:
            section["compression"] = "LOSSLESS"
        if spec.pinned_limit:
            config.setdefault("pinned_pool", {})["limit"] = spec.pinned_limit
        if spec.name == "attach":
            handle = ferry.attach(workload.model, memory_limit=self.memory_limit, config=config)
            self._cleanup.callback(handle.close)
            self.runtime = handle.runtime
            # The loss is computed outside the model's own forward call.
            return handle.step
        runtime = self.runtime = ferry.Runtime(config, workload.device)
        return lambda: runtime.saved_tensors(workload.parameters)

    def _make_peer(self) -> Hooks:
        module, _, name = self.spec.name.partition(":")
        peer = getattr(importlib.import_module(module), name)
        arguments: list[Any] = [self.workload.parameters, self.budget or 0]
        count = len(inspect.signature(peer).parameters)
        return functools.partial(peer, *arguments[:count])

    def _make_forwards(self) -> dict[Any, Callable[..., Any]]:
        """The compiled or checkpointed `forward` of each layer that has one."""
        spec, layers = self.spec, self.workload.layers
        forwards: dict[Any, Callable[..., Any]] = {}
        if spec.is_compiled:
            backend, whole = _compiler(spec, self.workload.device), "whole" in spec.options
            for module in [self.workload.backbone] if whole else layers:
                forwards[module] = torch.compile(
                    module.forward, backend=backend, dynamic=False, fullgraph=whole
                )
        for layer in layers[: self._checkpointed_layers(len(layers))]:
            forward = forwards.get(layer, layer.forward)
            forwards[layer] = functools.partial(self._checkpoint, forward)
        return forwards

    def _checkpointed_layers(self, total: int) -> int:
        spec = self.spec
        if "checkpoint" in spec.options or spec.name == "selective" or spec.value == "all":
            return total
        if spec.name == "recompute":
            return total // 2 if spec.value == "half" else int(spec.value)
        return 0

    def _checkpoint(self, forward: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.runtime and "offload" in self.spec.options:
                stack.enter_context(self.runtime.scope("layer", "offload"))
            if "cpu" in self.spec.options:
                stack.enter_context(_inputs_on_cpu())
            options: dict[str, Any] = {"use_reentrant": False}
            if self.spec.name == "selective":
                options["context_fn"] = functools.partial(_selective_contexts, int(self.spec.value))
            layer = functools.partial(forward, **keywords)
            return torch.utils.checkpoint.checkpoint(layer, *inputs, **options)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Changes the model as this variant needs, and then back."""
        marked = self.workload.cheap_modules() if "marks" in self.spec.options else []
        for module in marked:
            ferry.recompute(module)
        for layer, forward in self._forwards.items():
            layer.forward = forward
        is_traced = bool({"graph", "whole"} & set(self.spec.options))
        try:
            with self.workload.unmasked() if is_traced else contextlib.nullcontext():
                yield
        finally:
            for module in [*marked, *self._forwards]:
                del module.forward

    def length(self, step: int) -> int | None:
        """The length of a step's batch: between half and all of the workload's, if it varies."""
        if "varying" not in self.spec.options:
            return None
        full = self.workload.length
        return int(full - full * (step * 0.381966 % 1) / 2)
