"""Streamed weights cross PCIe compressed, and operations on them are recomputed."""

import pytest
import torch
from helpers import ZERO_BUDGET, assert_same_bits, recomputed_names
from optimizer_jobs import BLOCK_BYTES, Job
from torch import nn

import ferry


def through_numpy(weight):
    weight.view(torch.int16).numpy()[0] = 0


CHANGES = {
    "none": lambda weight: None,
    "operator": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data[5].zero_(),
    "assignment": lambda weight: setattr(weight, "data", weight * 2),
    "numpy": through_numpy,
}


@pytest.mark.parametrize("change", CHANGES)
def test_compressed_weights_are_exact_and_follow_changes(device, change):
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(512, 512, bias=False) for _ in range(6)]
        return nn.Sequential(*layers).bfloat16().requires_grad_(False)

    model, plain, x = build(), build(), torch.ones(4, 512).bfloat16().to(device)
    rt = ferry.Runtime(device=device)
    streamer = rt.stream_weights(model, "1MiB")
    streamer.compress()
    assert streamer.device_bytes > 1 << 20
    before = rt.stats()["transfer"]["upload"]["bulk_bytes"]
    model(x)
    for each in (model, plain):
        CHANGES[change](each[3].weight)
    assert_same_bits([model(x), model(x)], [plain.to(device)(x)] * 2)
    stats = rt.stats()
    uploaded = stats["transfer"]["upload"]["bulk_bytes"] - before
    assert uploaded < 0.85 * stats["residency"]["fetched_bytes"]


@pytest.mark.parametrize("writes", [False, True])
def test_products_with_streamed_weights_are_replayed_with_forward_s_values(device, writes):
    def run(job):
        for _ in range(5):
            loss = job.model(job.x)
            # Backward itself never reads a bias.
            for block in job.model.layers if writes else ():
                block.up.bias.data.fill_(len(job.optimizer.state))
            loss.backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
        return job.tensors()

    plain, job = Job(device, rows=512), Job(device, rows=512)
    plain.model.to(device)
    job.model.to(device)
    handle = ferry.attach(job.model, **ZERO_BUDGET)
    handle.runtime.stream_weights(job.model.layers, 2 * BLOCK_BYTES, model=job.model)
    assert_same_bits(run(job), run(plain))
    assert any("up" in name for name in recomputed_names(handle.runtime))
