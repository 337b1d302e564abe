"""Every feature is right, and silent, under each of PyTorch's CUDA allocators."""

import os
import subprocess

import pytest
from helpers import python_command

PROGRAM = """
    import copy, gc, warnings
    import ferry, torch
    from torch import nn

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    saved = {"device_budget": "2MiB", "compression": "LOSSLESS"}
    rt = ferry.Runtime({"saved_tensors": saved})
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(4)))
    model, spare = copy.deepcopy(plain), copy.deepcopy(plain)
    plain.to(rt.device)
    data = [{"x": torch.randn(512, 512), "rows": torch.eye(4).to_sparse()} for _ in range(6)]
    expected = []
    for batch in data:
        loss = plain(batch["x"].to(rt.device)).tanh().square().sum()
        loss.backward()
        expected.append(loss.item())

    # Many of PyTorch's warnings come only once in a process.
    torch.set_warn_always(True)
    warnings.simplefilter("error")
    rt.move(spare, "device")
    if rt.device.type == "cuda":
        rt.record_stream(spare, torch.cuda.current_stream())
    rt.move(spare, "pinned")
    rt.buffers.flatten(nn.Linear(8, 8).to(rt.device).parameters()).zero_grad()
    losses = []
    with rt.stream_weights(list(model), "5MiB"):
        for batch in rt.batches(data):
            with rt.saved_tensors():
                loss = ferry.recompute(torch.tanh)(model(batch["x"])).square().sum()
            loss.backward()
            losses.append(rt.to_host(loss))
        assert [loss.wait().item() for loss in losses] == expected
        for ours, theirs in zip(model.parameters(), plain.parameters()):
            assert torch.equal(ours.grad.cpu(), theirs.grad.cpu())
    assert rt.stats()["saved_tensors"]["offloaded_bytes"] > 0
    rt.summary(), rt.advice(), rt.trim(), rt.free(spare)

    # The allocator goes back to the streams that it has served, after their runtime has gone.
    brief = ferry.Runtime('buffers { buffer { name: "b" numel: 10000000 } }')
    del brief
    gc.collect()
    torch.cuda.empty_cache()
"""

CAPPED_PROGRAM = """
    import ferry, torch
    from torch import nn

    cap = 4 << 30
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    model = nn.Linear(8, 8).cuda()
    ferry.attach(model)

    def step():
        model(torch.ones(8, device="cuda")).sum().backward()

    def allocate(share):
        torch.empty(int(share * cap), dtype=torch.uint8, device="cuda")
        return torch.cuda.memory_stats()["num_alloc_retries"]

    step(), step()
    assert torch.cuda.memory_reserved() < 0.1 * cap
    assert [allocate(0.5), allocate(0.6)] == [0, 1]
    step()
    assert [allocate(0.7), allocate(0.8)] == [1, 1]
"""

GPU_ALLOCATORS = {
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "uncached": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="default"),
        *(pytest.param(v, id=k, marks=pytest.mark.gpu) for k, v in GPU_ALLOCATORS.items()),
    ],
)
def test_training_is_right_and_raises_no_warning(settings):
    result = subprocess.run(
        python_command(PROGRAM),
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | settings,
    )
    assert result.returncode == 0, result.stderr
    # A warning on a thread of autograd's or Ferry's is printed, not raised.
    assert "Warning" not in result.stderr
    assert "ferry" not in result.stderr


@pytest.mark.gpu
def test_a_capped_allocator_does_not_empty_its_cache_for_each_larger_tensor():
    result = subprocess.run(
        python_command(CAPPED_PROGRAM), capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
