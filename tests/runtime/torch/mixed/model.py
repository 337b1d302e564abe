"""The model of a program."""

import contextlib
import random

import torch
from helpers import current_stream, delay, new_stream, on_stream
from quick_compiler import QuickCompiler
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ferry
from mixed.program import WIDTH


class PlannedError(Exception):
    """What a program raises on purpose."""


def fail(*arguments):
    raise PlannedError


def share(tensor, stream):
    """Keeps a tensor's memory from being reused under a stream that did not allocate it."""
    if not tensor.is_cpu:
        tensor.record_stream(stream)


class Setting:
    """What a model and its copies share. Without a runtime, they are plain PyTorch."""

    def __init__(self, program, device, with_ferry):
        self.device, self.with_ferry, self.runtime = device, with_ferry, None
        self.side = new_stream(device)
        self._delays = program.delays if with_ferry else 0
        self._rng = random.Random(program.seed)

    def __deepcopy__(self, memo):
        return self

    def maybe_delay(self, *ignored):
        if self._rng.random() < self._delays:
            delay(self.device, milliseconds=2)


class Gate(nn.Module):
    def forward(self, x):
        return functional.silu(x) * x.roll(1, 1)


class Attention(nn.Module):
    def forward(self, x):
        return (x @ x.t() / WIDTH).softmax(-1) @ x


class Transposed(nn.Module):
    """Autograd saves views of its weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH + 1, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return x @ self.weight[1:].t() * self.weight[0]


class InPlace(nn.Module):
    def forward(self, x):
        return (x + 0.5).relu_()


class Views(nn.Module):
    """Saves one storage as several overlapping views."""

    def forward(self, x):
        wide = torch.cat([x, x.sin()], 1)
        return wide[:, 1::2] * wide[:, 3 : WIDTH + 3].cos() + wide[:1, :WIDTH].expand_as(x) * x


def _outer_products(x):
    products = x[:, :, None].tanh() * x[:, None, :].sin()
    return ((products @ products).tanh() @ products).sin().mean(2)


class Compiled(nn.Module):
    """The compiler knows nothing of `sim`, so there it runs eagerly."""

    def __init__(self):
        super().__init__()
        torch.compiler.reset()
        self.function = torch.compile(_outer_products, backend=QuickCompiler(), fullgraph=True)

    def forward(self, x):
        return _outer_products(x) if x.device.type == "sim" else self.function(x)


def _compressible():
    """Frozen weights that are large enough to be sent compressed."""
    layers = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Linear(1024, WIDTH))
    return layers.bfloat16().float().requires_grad_(False)


def _deep():
    """So many trained weights that their gradients and state are sent compressed."""
    inner = (nn.Linear(96, 96, bias=False) for _ in range(10))
    return nn.Sequential(nn.Linear(WIDTH, 96), *inner, nn.Linear(96, WIDTH))


LAYERS = {
    "deep": _deep,
    "compiled": Compiled,
    "norm": lambda: nn.LayerNorm(WIDTH),
    "gelu": nn.GELU,
    "gate": Gate,
    "dropout": lambda: nn.Dropout(0.25),
    "attention": Attention,
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "compressible": _compressible,
    "tied": lambda: nn.Linear(WIDTH, WIDTH),
    "transposed": Transposed,
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "rrelu": nn.RReLU,
    "relu_": InPlace,
    "views": Views,
}


class Block(nn.Module):
    """Takes two activations to two. The second may be computed on a side stream."""

    def __init__(self, spec, setting, tied):
        super().__init__()
        self.spec, self.setting = spec, setting
        self.layers = nn.Sequential(*(LAYERS[name.rstrip("*")]() for name in spec.layers))
        for name, layer in zip(spec.layers, self.layers, strict=True):
            if name == "tied":
                layer.weight = tied
            if name.endswith("*") and setting.with_ferry:
                ferry.recompute(layer)
        self.branch = nn.Linear(WIDTH, WIDTH) if spec.branch else None

    def _run_branch(self, y):
        self.setting.maybe_delay()
        y = self.branch(y).tanh()
        if y.requires_grad:
            y.register_hook(self.setting.maybe_delay)
        return y

    def forward(self, x, y):
        device, side = self.setting.device, self.setting.side
        main = current_stream(device)
        self.setting.maybe_delay()
        if self.spec.branch == "side":
            side.wait_stream(main)
            share(y, side)
            with on_stream(device, side):
                y = self._run_branch(y)
            share(y, main)
        elif self.spec.branch:
            y = self._run_branch(y)
        x = self.layers(x)
        if x.requires_grad:
            x.register_hook(self.setting.maybe_delay)
        if self.spec.branch == "side":
            main.wait_stream(side)
        return x, y


class Model(nn.Module):
    def __init__(self, program, setting):
        super().__init__()
        self.setting = setting
        self.stem = nn.Linear(WIDTH, 2 * WIDTH)
        tied = nn.Linear(WIDTH, WIDTH).weight
        self.blocks = nn.ModuleList(Block(spec, setting, tied) for spec in program.blocks)
        self.head = nn.Linear(WIDTH, WIDTH)

    def _scope(self, block):
        if block.spec.placement and self.setting.runtime:
            return self.setting.runtime.scope("block", block.spec.placement)
        return contextlib.nullcontext()

    def forward(self, inputs):
        x, y = self.stem(inputs).chunk(2, 1)
        for block in self.blocks:
            with self._scope(block):
                if block.spec.checkpoint and torch.is_grad_enabled():
                    reentrant = block.spec.checkpoint == "reentrant"
                    x, y = checkpoint(block, x, y, use_reentrant=reentrant)
                else:
                    x, y = block(x, y)
        return self.head(x.tanh() + y)
