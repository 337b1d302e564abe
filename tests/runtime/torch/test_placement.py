"""Given the optimizer, ferry.attach takes off the GPU what does not fit."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import assert_same_bits, synchronize
from optimizer_jobs import BLOCK_BYTES, Job, clip
from torch import optim

import ferry

pytestmark = pytest.mark.streams("needs a device that is not the CPU")
LAYERS = 48
WEIGHTS = LAYERS * BLOCK_BYTES


@pytest.fixture(autouse=True)
def warm_libraries(device):
    """A GPU's libraries take workspaces that are larger than these models."""
    job = Job(device, layers=1)
    job.model.to(device)
    job.train(1)


def start(device, trained=lambda name: True, make=optim.AdamW):
    job = Job(device, make, LAYERS)
    for name, weight in job.model.named_parameters():
        weight.requires_grad_(trained(name))
    return job


def attach(job, room, device, config=""):
    """Returns the handle and the limit. What else the process holds is not to decide the test."""
    memory = torch.get_device_module(device)
    gc.collect()
    others = memory.memory_allocated() - sum(w.nbytes for w in job.weights if not w.is_cpu)
    memory.reset_peak_memory_stats()
    limit = others + int(room)
    return ferry.attach(job.model, job.optimizer, memory_limit=limit, config=config), limit


def expected(device, *arguments, steps=4):
    job = start(device, *arguments)
    job.model.to(device)
    return [tensor.cpu() for tensor in (*job.train(steps, 2, clip), *job.tensors())]


def streamed_blocks(job):
    return sum(block.up.weight.is_cpu for block in job.model.layers)


@pytest.mark.parametrize(
    ("room", "offloads", "blocks"),
    [(12, False, (0, 0)), (4, True, (0, 0)), (2.5, True, (12, 40)), (1.2, True, (41, 48))],
)
def test_a_model_on_the_cpu_keeps_on_the_gpu_what_fits(device, room, offloads, blocks):
    wanted, job = expected(device), start(device)
    handle, limit = attach(job, room * WEIGHTS, device)
    assert_same_bits([*job.train(4, 2, clip), *job.tensors()], wanted)
    assert torch.get_device_module(device).max_memory_allocated() <= limit
    assert (handle.offloaded_optimizer is not None) == offloads
    assert blocks[0] <= streamed_blocks(job) <= blocks[1]


def test_adapters_and_their_state_stay_while_frozen_weights_stream(device):
    def trained(name):
        return name.endswith("bias")

    wanted, job = expected(device, trained), start(device, trained)
    handle, _ = attach(job, 0.8 * WEIGHTS, device)
    assert_same_bits([*job.train(4, 2, clip), *job.tensors()], wanted)
    assert streamed_blocks(job) > LAYERS / 2 and handle.offloaded_optimizer is None
    assert all(weight.device == device for weight in job.weights if weight.requires_grad)


@pytest.mark.parametrize("room", [12, 1.2])
def test_a_resumed_job_evaluates_first_and_goes_on_after_close(device, room):
    first, job = start(device), start(device)
    first.model.to(device)
    first.train(1)
    job.model.load_state_dict(first.model.state_dict())
    job.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    job.passes = first.passes
    handle, _ = attach(job, room * WEIGHTS, device)
    with torch.inference_mode():
        assert_same_bits([job.model(job.x)], [first.model(job.x)])
    job.train(2)
    handle.close()
    job.train(1)
    first.train(3)
    assert_same_bits(job.tensors(), first.tensors())


def test_a_model_on_the_gpu_is_placed_at_once_and_a_later_optimizer_is_offloaded_too(device):
    job = start(device)
    job.model.to(device)
    first, limit = attach(job, 2.5 * WEIGHTS, device)
    blocks, earlier = streamed_blocks(job), weakref.ref(first.offloaded_optimizer)
    job.train(2)
    job.optimizer = optim.AdamW(job.weights)
    second = ferry.attach(job.model, job.optimizer, memory_limit=limit)
    assert second.streamer is first.streamer and streamed_blocks(job) == blocks > 0
    del first
    gc.collect()
    torch.get_device_module(device).reset_peak_memory_stats()
    job.train(2)
    assert earlier() is None and torch.get_device_module(device).max_memory_allocated() <= limit


def test_dropping_a_placed_model_frees_it(device):
    job = start(device)
    attach(job, 1.2 * WEIGHTS, device)
    job.train(2)
    model = weakref.ref(job.model)
    del job
    gc.collect()
    assert model() is None


def test_a_placement_that_is_refused_is_tried_again(device):
    wanted, job = expected(device, steps=2), start(device)
    attach(job, 1.2 * WEIGHTS, device)
    with pytest.raises(ferry.Error, match=r"step\(closure\)"):
        job.optimizer.step(lambda: job.model(job.x))
    assert_same_bits([*job.train(2, 2, clip), *job.tensors()], wanted)

    job = start(device)
    attach(job, 4 * WEIGHTS, device, {"pinned_pool": {"limit": "8MiB"}})
    for _ in range(2):
        with pytest.raises(ferry.OutOfMemoryError, match="pinned"):
            job.model(job.x)


@pytest.mark.gpu
def test_auto_is_the_process_s_share_of_the_card(device):
    with device:
        blocks = [torch.nn.Sequential(torch.nn.Linear(4096, 4096)) for _ in range(16)]
    model = torch.nn.Sequential(*blocks)
    gc.collect()
    torch.cuda.empty_cache()
    card = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 30)) / card)
    try:
        assert ferry.attach(model, optim.AdamW(model.parameters())).streamer is not None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("why", ["class", "weight on the CPU"])
def test_an_optimizer_that_cannot_be_offloaded_keeps_everything_on_the_gpu(device, why):
    class Own(optim.SGD):
        def step(self):
            return super().step()

    def with_a_scalar(weights):
        return optim.AdamW([*weights, torch.nn.Parameter(torch.ones(()))], foreach=False)

    job = start(device, make=(lambda w: Own(w, momentum=0.5)) if why == "class" else with_a_scalar)
    handle, _ = attach(job, 5 * WEIGHTS, device)
    job.train(2)
    assert handle.streamer is None and handle.offloaded_optimizer is None


@pytest.mark.sim
def test_frozen_weights_are_compressed_once_the_gpu_waits_for_them(device):
    gc.collect()
    blocks = [torch.nn.Sequential(torch.nn.Linear(1024, 1024, bias=False)) for _ in range(12)]
    model = torch.nn.Sequential(torch.nn.Linear(4, 1024), *blocks).bfloat16()
    model[1:].requires_grad_(False)
    handle = ferry.attach(model, optim.SGD(model[0].parameters()), memory_limit="20MiB")
    x, uploaded = torch.randn(2, 4).bfloat16().to(device), []
    for _ in range(8):
        model(x).sum().backward()
        synchronize(device)
        stats = handle.runtime.stats()
        uploaded.append((stats["transfer"]["upload"]["bulk_bytes"], stats["residency"]))
    (before, old), (after, new) = uploaded[-2:]
    assert after - before < 0.8 * (new["fetched_bytes"] - old["fetched_bytes"])
