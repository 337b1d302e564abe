"""Tensor subclasses and models for the tests of weights."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class Scaled(torch.Tensor):
    """fp8 data with a scale, as quantisation libraries wrap it."""

    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Scaled(parts["codes"], parts["scale"])

    def widened(self):
        return self.codes.to(self.dtype) * self.scale

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Scaled(func(args[0].codes), args[0].scale)
        return func(*tree_map_only(Scaled, Scaled.widened, args), **(kwargs or {}))


def scaled_linear(width, device):
    linear = nn.Linear(width, width, bias=False)
    codes = linear.weight.detach().to(torch.float8_e4m3fn).to(device)
    weight = Scaled(codes, torch.tensor(1.5, device=device))
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


class Block(nn.Module):
    """Saves a weight itself, views of weights and a buffer. Its parameters take 33,792 bytes."""

    NBYTES = (2 * 64 * 64 + 4 * 64) * 4

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.up = nn.Linear(64, 64)
        self.down = nn.Linear(64, 64)
        self.register_buffer("gain", torch.rand(64))

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gain


def stack(depth=8):
    return nn.Sequential(*(Block() for _ in range(depth)))


def twins(model, device):
    """A resident copy, and the model itself."""
    return copy.deepcopy(model).to(device), model


def run(forward, x):
    x = x.clone().requires_grad_()
    out = forward(x)
    out.square().sum().backward()
    return torch.stack([out.detach(), x.grad])


def same_weights(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(torch.equal(p.cpu(), q.cpu()) for p, q in pairs)


def same_gradients(a, b):
    pairs = [(p.grad, q.grad) for p, q in zip(a.parameters(), b.parameters(), strict=True)]
    return all(p is q if p is None or q is None else torch.equal(p, q) for p, q in pairs)
