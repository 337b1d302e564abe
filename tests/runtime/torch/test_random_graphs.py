"""Seeded random graphs, full of views, give plain PyTorch's gradients."""

import contextlib
import random

import pytest
import torch
from helpers import assert_same_bits, deterministic, runtime, saved_stats

import ferry

SIDE = 24
# Each takes a square matrix to a view of one.
VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[3:4].expand(SIDE, SIDE),
    lambda x: x[:, 5:6].expand(SIDE, SIDE),
    lambda x: torch.cat([x, x * 2], 1)[:, 1::2],
    lambda x: torch.cat([x * 3, x])[7 : 7 + SIDE],
    lambda x: x.flatten()[1 : 2 * SIDE].unfold(0, SIDE, 1),
    lambda x: x.diagonal().expand(SIDE, SIDE),
    lambda x: torch.view_as_complex(torch.stack([x, x.sin()], -1)).imag,
]
OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.sin() + b,
    lambda a, b: a.softmax(0) * b.sigmoid(),
    lambda a, b: (a + b).relu_(),
    lambda a, b: torch.where(a > b, a, b.cos()),
    lambda a, b: (a.bfloat16() * b.bfloat16()).float(),
    lambda a, b: (a.double().cos() * b).float(),
    lambda a, b: (torch.complex(a, b).conj() * torch.complex(b, a)).real.tanh(),
    ferry.recompute(lambda a, b: torch.nn.functional.gelu(a * 2) * b),
    ferry.recompute(lambda a, b: torch.nn.functional.layer_norm(a + b, [SIDE]).t()),
]


def gradients(seed, leaves, hooks):
    rng = random.Random(seed)
    with hooks():
        values = [leaf * 1 for leaf in leaves]
        for _ in range(rng.randrange(10, 40)):
            a, b = (rng.choice(VIEWS)(rng.choice(values + leaves[:1])) for _ in range(2))
            values.append(rng.choice(OPERATIONS)(a, b))
            if rng.random() < 0.4:
                values.pop(rng.randrange(len(values)))
        first, second = (sum(v.sin().sum() for v in rng.choices(values, k=3)) for _ in range(2))
        del values, a, b
    return [
        *torch.autograd.grad(first, leaves, retain_graph=True, allow_unused=True),
        *torch.autograd.grad(second, leaves, allow_unused=True),
    ]


@pytest.mark.parametrize("compression", ["OFF", "LOSSLESS"])
@pytest.mark.parametrize("budget", [0, 5000, 40000, "unlimited"])
def test_random_graphs(device, budget, compression):
    rt = runtime(device, budget, compression=compression)
    leaves = [torch.randn(SIDE, SIDE, device=device, requires_grad=True) for _ in range(3)]
    for seed in range(15):
        print(f"seed {seed}")
        with deterministic():
            expected = gradients(seed, leaves, contextlib.nullcontext)
            for _ in range(1 + seed % 3):
                assert_same_bits(gradients(seed, leaves, rt.saved_tensors), expected)
        assert saved_stats(rt)["live_bytes"] == 0
    stats = saved_stats(rt)
    if budget == "unlimited":
        assert stats["recomputed_bytes"] > 0
    else:
        assert stats["offloaded_bytes"] > 0
        assert stats["peak_device_bytes"] <= budget
