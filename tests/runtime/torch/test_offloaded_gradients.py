"""Streamed weights are trained with their gradients and optimizer state off the device."""

import copy
import gc
import io

import pytest
import torch
from helpers import assert_same_bits
from optimizer_jobs import BLOCK_BYTES, LAYERS, Job, clip
from torch import nn, optim

import ferry

OPTIMIZERS = {
    "adamw": optim.AdamW,
    "fused": lambda p: optim.AdamW(p, fused=True),
    "sgd": lambda p: optim.SGD(p, 0.01),
    "nesterov": lambda p: optim.SGD(p, 0.01, momentum=0.9, nesterov=True, foreach=True),
}


def resident(device, make=optim.AdamW):
    job = Job(device, make)
    job.model.to(device)
    return job


def offloaded(device, make=optim.AdamW, layers=LAYERS, budget=None):
    job = Job(device, make, layers)
    job.rt = ferry.Runtime(device=device)
    job.streamer = job.rt.stream_weights(job.model.layers, 2 * BLOCK_BYTES, model=job.model)
    job.handle = job.rt.offload_optimizer(job.optimizer, budget)
    return job


def compare(device, program, make=optim.AdamW):
    jobs = offloaded(device, make), resident(device, make)
    assert_same_bits(*([*program(job), *job.tensors()] for job in jobs))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accumulation_and_clipping_keep_their_bits(device, name, set_to_none):
    if device.type == "sim" and name == "fused":
        pytest.skip("sim lacks its kernel")
    compare(device, lambda job: job.train(4, 3, clip, set_to_none), OPTIMIZERS[name])


def saved_and_loaded(gradient):
    file = io.BytesIO()
    torch.save(gradient, file)
    file.seek(0)
    return torch.load(file)


def in_inference_mode(gradient, other):
    with torch.inference_mode():
        return [gradient.reshape(-1).to(torch.float64), gradient.t().contiguous()]


USES = {
    "read": lambda g, other: [g.cpu(), g.abs().max(), g @ other, torch.tensor(g[0].tolist())],
    "copies": lambda g, other: [copy.deepcopy(g), saved_and_loaded(g), g.cpu() + len(repr(g)) * 0],
    "data": lambda g, other: [g.data.clamp_(-0.01, 0.01)],
    "views": lambda g, other: [g[3].zero_(), g.t()[5:9].mul_(2), g.view(torch.int32).sum()],
    "two": lambda g, other: [g.add_(other), torch.cat([g.flatten(), other.flatten()])],
    "out": lambda g, other: [torch.mul(other, 3, out=g)],
    "lists": lambda g, other: torch._foreach_add([g, other], [other, g], alpha=2),
    "inference": in_inference_mode,
}


@pytest.mark.parametrize("use", USES)
def test_a_program_reads_and_writes_gradients_as_usual(device, use):
    def between(job):
        block = job.model.layers[2]
        return USES[use](block.up.weight.grad, block.down.weight.grad)

    compare(device, lambda job: job.train(2, 2, between))


def test_a_gradient_that_the_program_keeps_stays_as_it_was(device):
    def program(job):
        kept = []
        job.train(3, 1, lambda job: kept.append(job.model.layers[1].up.weight.grad))
        return kept

    compare(device, program)


@pytest.mark.no_sim("GradScaler has no kernels there")
@pytest.mark.parametrize("name", ["adamw", "fused"])
def test_a_gradient_scaler_unscales_and_skips_as_usual(device, name):
    def program(job):
        scaler, seen = torch.amp.GradScaler(device.type, init_scale=2.0**10), []
        for step in range(4):
            scaler.scale(job.model(job.x) * (float("inf") if step == 1 else 1)).backward()
            scaler.step(job.optimizer)
            scaler.update()
            seen += [] if step == 1 else [job.model.layers[0].up.weight.grad.clone()]
            job.optimizer.zero_grad()
        return seen

    compare(device, program, OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["adamw", "fused"])
def test_training_resumes_from_a_resident_checkpoint(device, name):
    if device.type == "sim" and name == "fused":
        pytest.skip("sim lacks its kernel")
    first, second = resident(device, OPTIMIZERS[name]), offloaded(device, OPTIMIZERS[name])
    first.train(2)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.passes = first.passes
    for job in (first, second):
        job.train(2)
    second.handle.close()
    for job in (first, second):
        job.train(1)
    assert_same_bits(second.tensors(), first.tensors())


@pytest.mark.streams("needs an allocator that counts")
def test_device_memory_does_not_hold_them_and_pinned_memory_does_not_grow(device):
    memory, layers = torch.get_device_module(device), 48
    resident(device).train(1)  # A GPU's libraries take their workspaces.
    gc.collect()
    memory.reset_peak_memory_stats()
    base = memory.memory_allocated()
    job = offloaded(device, layers=layers, budget=4 * BLOCK_BYTES)
    job.train(2, 2, clip)
    pinned = job.rt.stats()["pinned_pool"]["live_bytes"]
    job.train(2, 2, clip)
    assert memory.max_memory_allocated() - base < 0.75 * layers * BLOCK_BYTES
    assert job.rt.stats()["pinned_pool"]["live_bytes"] == pinned
    window, held = job.handle.device_bytes, memory.memory_allocated()
    job.optimizer.state.clear()
    job.handle.close()
    assert memory.memory_allocated() <= held - window


def test_what_needs_an_address_is_refused(device):
    job = offloaded(device)
    job.backward()
    gradient = job.model.layers[0].up.weight.grad
    for use in (gradient.data_ptr, gradient.t_):
        with pytest.raises(ferry.Error, match="clone"):
            use()


def test_the_host_s_room_is_checked_for_state_and_gradients_together(device):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    rt = ferry.Runtime({"pinned_pool": {"limit": "28MiB"}}, device)
    rt.stream_weights(model, "2MiB")
    with pytest.raises(ferry.OutOfMemoryError, match=r"needs 24.0+ MiB"):
        rt.offload_optimizer(optim.AdamW(model.parameters()))


def test_state_and_gradients_cross_pcie_compressed_and_keep_their_bits(device):
    jobs = [Job(device, layers=24) for _ in range(2)]
    for job in jobs:
        job.model.bfloat16()
        job.x = job.x.bfloat16()
    jobs[1].model.to(device)
    rt = ferry.Runtime(device=device)
    rt.stream_weights(jobs[0].model.layers, BLOCK_BYTES, model=jobs[0].model)
    rt.offload_optimizer(jobs[0].optimizer)

    def downloaded(run):
        before = rt.stats()["transfer"]["download"]["bulk_bytes"]
        run()
        return (rt.stats()["transfer"]["download"]["bulk_bytes"] - before) / (12 * BLOCK_BYTES)

    for job in jobs:
        job.train(3, 2, clip)
    assert 0.5 < downloaded(jobs[0].backward) < 0.8
    # The weights go home as they are.
    assert 1 + 2 * 0.5 < downloaded(jobs[0].optimizer.step) < 1 + 2 * 0.8
    jobs[1].backward()
    jobs[1].optimizer.step()
    for _ in range(2):
        assert_same_bits(*(job.tensors() for job in jobs))
        for job in jobs:
            job.train(1, 2, clip)
