"""device.memory_limit covers all that is allocated, in every step."""

import gc
import re

import pytest
import torch
from helpers import assert_same_bits, await_plan, deterministic, saved_stats
from quick_compiler import QuickCompiler
from torch import nn
from torch.nn import functional

import ferry

pytestmark = pytest.mark.streams("needs an allocator that counts: a GPU's or sim's")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Model(nn.Module):
    """Its logits are larger than any other tensor."""

    def __init__(self, width=64, vocabulary=512):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(12))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x).log_softmax(-1).gather(1, tokens[:, None]).mean()


class Job:
    def __init__(self, device):
        gc.collect()
        self.device, self.memory = device, torch.get_device_module(device)
        # On a GPU the tensors must outweigh the libraries' workspaces.
        self.scale = 32 if device.type == "cuda" else 1
        torch.manual_seed(0)
        self.model = Model().to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=False)

    def run(self, lengths, rt=None, accumulation=1):
        """Returns each step's peak."""
        peaks = []
        for index, length in enumerate(lengths):
            self.memory.reset_peak_memory_stats()
            tokens = torch.randint(512, (self.scale * length,)).to(self.device)
            with deterministic():
                self.model(tokens).backward()
            if (index + 1) % accumulation == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            peaks.append(self.memory.max_memory_allocated())
            if rt:
                await_plan(rt)
        return peaks

    def weights(self):
        return [p.detach().cpu() for p in self.model.parameters()]


def plain(device, lengths, **options):
    job = Job(device)
    peak = max(job.run(lengths, **options))
    return job.weights(), job.memory.memory_allocated(), peak


@pytest.mark.parametrize(
    ("lengths", "accumulation"),
    [
        ([1024] * 7, 1),
        ([1024] * 8, 2),
        ([400] * 5 + [1024, 400, 1024], 1),
        ([700, 1024, 400, 900, 1000, 650, 800, 1024], 2),
    ],
    ids=["steady", "accumulating", "a longer batch", "varying"],
)
@pytest.mark.parametrize("share", [0.7, 0.4])
def test_every_step_keeps_to_the_limit(device, lengths, accumulation, share):
    expected, lasting, peak = plain(device, lengths, accumulation=accumulation)
    limit = int(lasting + share * (peak - lasting))
    job = Job(device)
    with ferry.attach(job.model, memory_limit=limit) as handle:
        peaks = job.run(lengths, handle.runtime, accumulation)
    assert max(peaks) <= limit, [round(p / limit, 3) for p in peaks]
    assert_same_bits(job.weights(), expected)
    stats = saved_stats(handle.runtime)
    assert (stats["memory_limit_bytes"], stats["steps_over_limit"]) == (limit, 0)
    if len(set(lengths)) == 1:
        assert peaks[-1] > limit - 0.15 * (peak - lasting), "it gave up more than it had to"


def test_a_planned_step_fetches_each_tensor_once(device):
    _, lasting, peak = plain(device, [1024] * 2)
    job = Job(device)
    limit = int(lasting + 0.4 * (peak - lasting))
    config = {"saved_tensors": {"recompute": "DECLARED"}}
    rt = ferry.attach(job.model, memory_limit=limit, config=config).runtime
    job.run([1024] * 5, rt)
    before = saved_stats(rt)
    job.run([1024], rt)
    moved = {name: saved_stats(rt)[name] - before[name] for name in before if "ed_bytes" in name}
    assert 0 < moved["restored_bytes"] <= 1.1 * moved["offloaded_bytes"]
    assert moved["recomputed_bytes"] == 0


def test_when_everything_fits_nothing_moves(device):
    job = Job(device)
    rt = ferry.attach(job.model).runtime
    job.run([256] * 6)
    stats = saved_stats(rt)
    assert stats["offloaded_bytes"] == stats["codec_input_bytes"] == stats["recomputed_bytes"] == 0
    assert stats["steps"] < 6, "steps with room to spare should run with no hooks"


def test_a_long_batch_fits_after_steps_with_no_hooks(device):
    lengths = [32] * 6 + [2048]
    expected, lasting, peak = plain(device, lengths)
    limit = int(lasting + 0.6 * (peak - lasting))
    job = Job(device)
    rt = ferry.attach(job.model, memory_limit=limit).runtime
    assert max(job.run(lengths)) <= limit
    assert saved_stats(rt)["steps"] < len(lengths)
    assert_same_bits(job.weights(), expected)


def test_the_error_names_a_limit_that_would_do(device):
    job = Job(device)
    ferry.attach(job.model, memory_limit=job.memory.memory_allocated() + (1 << 20))
    with pytest.raises(ferry.OutOfMemoryError, match=r"optimizer state.*working tensors") as error:
        job.run([1024] * 3)
    least = re.search(r'least limit that would do is "(.*?)"', str(error.value))[1]
    del job, error

    job = Job(device)
    rt = ferry.attach(job.model, memory_limit=least).runtime
    peaks = job.run([1024] * 6, rt)
    limit = saved_stats(rt)["memory_limit_bytes"]
    assert 0.8 * limit < max(peaks) <= limit


@pytest.mark.filterwarnings("ignore:a step went over")
@pytest.mark.parametrize("is_one_graph", [False, True])
def test_a_gradient_that_comes_after_the_last_saved_tensor_counts(device, is_one_graph):
    torch.compiler.reset()
    job = Job(device)
    job.run([256])
    model = nn.Sequential(nn.Embedding(40_000 * job.scale, 64), Block(64), Block(64)).to(device)
    limit = job.memory.memory_allocated() + model[0].weight.nbytes * 3 // 4
    rt = ferry.attach(model, memory_limit=limit).runtime
    if is_one_graph:
        model.compile(backend=QuickCompiler())
    with pytest.raises(ferry.OutOfMemoryError, match="no plan fits"):
        for _ in range(3):
            model.zero_grad()
            model(torch.arange(256).to(device)).sum().backward()
    assert saved_stats(rt)["steps_over_limit"] == 1


def fresh_blocks(device):
    """What earlier tests have left would add to the room once it was freed."""
    torch.compiler.reset()
    gc.collect()
    return nn.Sequential(*(Block(64) for _ in range(6))).to(device)


def measured_step(model, device):
    model.zero_grad()
    torch.sim.reset_peak_memory_stats()
    model(torch.ones(1024, 64).to(device).requires_grad_()).square().mean().backward()


@pytest.mark.sim
@pytest.mark.filterwarnings("ignore:a step went over")
def test_a_new_cut_is_not_refused_for_what_the_old_one_needed(device):
    compiler, model = QuickCompiler(), fresh_blocks(device)
    limit = torch.sim.memory_allocated() + (8 << 20)
    ferry.attach(model, memory_limit=limit)
    model.compile(backend=compiler)
    for _ in range(5):
        measured_step(model, device)
    assert len(compiler.saved_bytes) == 2
    assert torch.sim.max_memory_allocated() <= limit


@pytest.mark.sim
@pytest.mark.filterwarnings("ignore:a step went over")
def test_blocks_whose_tensors_cannot_move_are_cut_again_if_they_pass_the_limit(device):
    compiler, model = QuickCompiler(), fresh_blocks(device)
    for block in model:
        block.compile(backend=compiler)
    limit = torch.sim.memory_allocated() + (23 << 19)
    rt = ferry.attach(model, memory_limit=limit).runtime
    workspace = torch.empty(0).to(device)
    for _ in range(6):
        with rt.scope("all", "keep"):
            measured_step(model, device)
        if not workspace.numel():
            workspace = torch.empty(5 << 16).to(device)
    assert len(compiler.saved_bytes) == 2
    assert torch.sim.max_memory_allocated() <= limit


def test_a_smaller_batch_goes_on_after_the_error(device):
    _, _, peak = plain(device, [128] * 2)
    job = Job(device)
    ferry.attach(job.model, memory_limit=peak + peak // 50)
    with pytest.raises(ferry.OutOfMemoryError, match="no plan fits"):
        job.run([8192] * 2)
    assert max(job.run([128] * 4)) <= peak + peak // 50


@pytest.mark.gpu
def test_auto_is_what_the_process_may_use(device):
    expected, _, peak = plain(device, [4096] * 5)
    job = Job(device)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * peak / torch.cuda.mem_get_info()[1])
    try:
        ferry.attach(job.model)
        job.run([4096] * 5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_bits(job.weights(), expected)
