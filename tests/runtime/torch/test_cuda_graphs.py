"""A step that is captured in a CUDA graph keeps to its limit, with the same bits."""

import contextlib
import gc

import pytest
import torch
from helpers import ZERO_BUDGET, assert_same_bits, deterministic, runtime, saved_stats
from torch import nn
from torch.nn import functional

import ferry

pytestmark = pytest.mark.gpu
ROWS, WIDTH, LAYERS = 8192, 256, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.dropout, self.down = nn.Dropout(0.1), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(self.dropout(functional.silu(gate) * value))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.float().square().mean()


class Job:
    def __init__(self, device):
        gc.collect()
        torch.manual_seed(0)
        self.model = Model().to(device, torch.bfloat16)
        self.x = torch.randn(ROWS, WIDTH, device=device, dtype=torch.bfloat16)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), capturable=True)
        self.hooks = contextlib.nullcontext

    def step(self):
        self.optimizer.zero_grad()
        with self.hooks():
            loss = self.model(self.x)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def capture(self, warmup=3):
        """Returns how far the allocated memory rose."""
        with deterministic():
            for _ in range(warmup):
                self.step()
            self.optimizer.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            self.base = torch.cuda.memory_allocated()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.loss = self.step()
        # No replay waits for PyTorch to reset the random offset on the capture's stream.
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - self.base

    def train(self, eagerly_too=True):
        """Its second batch has exponents that do not compress."""
        losses = []
        for spread in (0, 30, 0):
            self.x.copy_(torch.randn_like(self.x) * (spread * torch.rand_like(self.x)).neg().exp2())
            self.graph.replay()
            losses.append(self.loss.clone())
        if eagerly_too:
            with deterministic():
                losses.append(self.step())
        return [tensor.detach().cpu() for tensor in (*losses, *self.model.parameters())]


def plain(device, warmup=3, eagerly_too=True):
    job = Job(device)
    return job.capture(warmup), job.train(eagerly_too)


@pytest.mark.parametrize("pinned", ["8GiB", "8MiB"])
def test_a_captured_step_keeps_to_the_limit(device, pinned):
    need, expected = plain(device)
    job = Job(device)
    limit = torch.cuda.memory_allocated() + need // 2
    config = {"pinned_pool": {"limit": pinned}}
    with ferry.attach(job.model, memory_limit=limit, config=config) as handle:
        assert job.capture() + job.base <= limit
        assert_same_bits(job.train(), expected)
        assert saved_stats(handle.runtime)["steps_over_limit"] == 0


@pytest.mark.parametrize("warmup", [1, 6])
def test_dropout_is_recomputed_with_each_replay_s_random_numbers(device, warmup):
    _, expected = plain(device, warmup, eagerly_too=False)
    job = Job(device)
    config = ZERO_BUDGET["config"] | {"pinned_pool": {"limit": "64MiB"}}
    with ferry.attach(job.model, memory_limit=None, config=config) as handle:
        job.capture(warmup)
        dropouts = [e for e in saved_stats(handle.runtime)["recomputed"] if "dropout" in e["name"]]
        assert dropouts
        assert_same_bits(job.train(eagerly_too=False), expected)


@pytest.mark.parametrize("compression", ["OFF", "LOSSLESS"])
def test_a_graph_with_declared_functions_outlives_its_runtime(device, compression):
    need, expected = plain(device)
    job, rt = Job(device), runtime(device, "32MiB", compression=compression)
    for block in job.model.layers:
        ferry.recompute(block.norm)
        ferry.recompute(block.dropout)
    job.hooks = rt.saved_tensors
    assert job.capture() < need / 2
    job.hooks = contextlib.nullcontext
    del rt
    gc.collect()
    assert_same_bits(job.train(), expected)


def test_batches_go_in_and_metrics_come_out(device):
    batches = [torch.randn(ROWS, WIDTH, dtype=torch.bfloat16) for _ in range(4)]
    job, expected = Job(device), []
    job.capture()
    for batch in batches:
        job.x.copy_(batch)
        job.graph.replay()
        expected.append(job.loss.cpu())

    job, results = Job(device), []
    with ferry.attach(job.model, **ZERO_BUDGET) as handle:
        job.capture()
        readback = handle.runtime.readback(2)
        for batch in handle.runtime.batches(batches):
            job.x.copy_(batch)
            job.graph.replay()
            results += readback.step({"loss": job.loss})
        results += readback.flush()
    assert_same_bits([values["loss"] for _, values in results], expected)


def test_backward_outside_the_graph_is_refused(device):
    job = Job(device)
    with ferry.attach(job.model, **ZERO_BUDGET):
        for _ in range(3):
            job.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = job.model(job.x)
        graph.replay()
        with pytest.raises(ferry.Error, match="forward and backward in one graph"):
            loss.backward()


# The first cut does not count cuBLAS's workspace, so at the lower share it may be made again.
@pytest.mark.filterwarnings("ignore:a step went over")
@pytest.mark.parametrize(("share", "first_that_fits"), [(0.85, 1), (0.7, 3)])
def test_inductor_s_own_graphs_are_cut_to_fit(device, share, first_that_fits):
    def run(room=None):
        """Returns the rise in memory in each step. The second step of a cut records its graphs."""
        torch.compiler.reset()
        job = Job(device)
        job.model.eval()
        job.optimizer.zero_grad = lambda: job.model.zero_grad(set_to_none=False)
        for weight in job.model.parameters():
            weight.grad = torch.zeros_like(weight)
        for block in job.model.layers:
            block.compile(mode="reduce-overhead")
        torch._C._cuda_clearCublasWorkspaces()
        base, rises, losses = torch.cuda.memory_allocated(), [], []
        handle = room and ferry.attach(job.model, memory_limit=base + room)
        for _ in range(7):
            if handle:
                handle.runtime.reset_peaks()
            torch.compiler.cudagraph_mark_step_begin()
            torch.cuda.reset_peak_memory_stats()
            losses.append(job.step().item())
            rises.append(torch.cuda.max_memory_allocated() - base)
        return rises, losses

    needs, expected = run()
    room = int(share * needs[1])
    rises, losses = run(room)
    torch.compiler.reset()
    assert room / 2 < max(rises[first_that_fits:]) <= room
    # Another cut fuses other operations.
    assert losses == pytest.approx(expected, rel=0.02)
