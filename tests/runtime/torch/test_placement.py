"""Given the optimizer, ferry.attach takes off the GPU what does not fit."""

import copy
import gc

import pytest
import torch
from helpers import assert_same_bits, synchronize
from optimizer_jobs import BLOCK_BYTES, Job, clip
from torch import optim

import ferry

pytestmark = pytest.mark.streams("needs a device that is not the CPU")
LAYERS = 48
WEIGHTS = LAYERS * BLOCK_BYTES


def start(device, trained=lambda name: True, make=optim.AdamW):
    job = Job(device, make, LAYERS)
    for name, weight in job.model.named_parameters():
        weight.requires_grad_(trained(name))
    return job


def attach(job, room, device):
    """Returns the handle and the limit. What else the process holds is not to decide the test."""
    memory = torch.get_device_module(device)
    gc.collect()
    others = memory.memory_allocated() - sum(w.nbytes for w in job.weights if not w.is_cpu)
    memory.reset_peak_memory_stats()
    limit = others + int(room)
    return ferry.attach(job.model, job.optimizer, memory_limit=limit), limit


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


def test_a_model_on_the_gpu_is_placed_at_once_and_only_once(device):
    job = start(device)
    job.model.to(device)
    assert attach(job, 2.5 * WEIGHTS, device)[0].streamer is not None
    blocks = streamed_blocks(job)
    assert attach(job, 2.5 * WEIGHTS, device)[0].streamer is None
    job.train(2)
    assert streamed_blocks(job) == blocks > 0


def test_an_unknown_optimizer_keeps_its_weights_and_state_on_the_gpu(device):
    class Own(optim.SGD):
        def step(self):
            return super().step()

    job = start(device, make=Own)
    handle, _ = attach(job, 4 * WEIGHTS, device)
    job.train(2)
    assert handle.streamer is None and handle.offloaded_optimizer is None


@pytest.mark.sim
def test_frozen_weights_are_compressed_once_the_gpu_waits_for_them(device):
    torch.manual_seed(0)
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
