"""One rank of test_distributed.py: trains with and without Ferry, and compares the weights."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_bits,
    deterministic,
    recomputed_names,
    runtime,
    saved_stats,
)
from quick_compiler import QuickCompiler
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import ferry


def recomputing(kind):
    """With ample pinned memory, measured times would decide what is recomputed."""
    # On one rank, FSDP2 gathers its weights by copies, whose inputs Ferry keeps too.
    limit = "6MiB" if kind == "fsdp2" and distributed.get_world_size() == 1 else "2MiB"
    return {
        "saved_tensors": {"device_budget": "0", "recompute": "AUTO"},
        "pinned_pool": {"limit": limit},
    }


def train(kind, device, hooks, compiler=None, offload=lambda optimizer: None):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(
            ferry.recompute(nn.LayerNorm(256)), nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)
        )
        for _ in range(3)
    ]
    blocks[1][1].requires_grad_(False)
    if compiler:
        blocks = [torch.compile(block, backend=compiler, fullgraph=True) for block in blocks]
    model = nn.Sequential(*blocks).to(device)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
        for part in [*blocks, model]:
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    offload(optimizer)
    torch.manual_seed(1 + distributed.get_rank())
    for _ in range(4):
        with hooks(model):
            loss = model(torch.randn(256, 256, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p if kind == "ddp" else p.full_tensor() for p in model.parameters()]


def main():
    backend, folder = sys.argv[1:]
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group(backend)
    report = {}
    for kind in ("ddp", "fsdp2"):
        with deterministic():
            expected = train(kind, device, lambda _: contextlib.nullcontext())
            for budget in ("unlimited", 1 << 20, 0):
                rt = runtime(device, budget)
                actual = train(kind, device, lambda m, rt=rt: rt.saved_tensors(m.parameters()))
                assert_same_bits(actual, expected)
            report[kind] = saved_stats(rt)

            rt = runtime(device)
            refusal = pytest.raises(ferry.InvalidArgumentError, match="FSDP2")
            with refusal if kind == "fsdp2" else contextlib.nullcontext():
                actual = train(kind, device, contextlib.nullcontext, offload=rt.offload_optimizer)
                assert_same_bits(actual, expected)
                assert rt.stats()["transfer"]["download"]["bulk_bytes"] > 0

            # With no blocks named, only FSDP's freeing of weights shows where its units end.
            rt = ferry.Runtime(recomputing(kind), device)
            assert_same_bits(train(kind, device, lambda _, rt=rt: rt.saved_tensors()), expected)
            assert {"addmm", "tanh"} <= recomputed_names(rt)

            attach = functools.cache(
                functools.partial(ferry.attach, memory_limit=None, config=recomputing(kind))
            )
            handles = []

            def attached(model, attach=attach, handles=handles):
                handles.append(attach(model))
                return contextlib.nullcontext()

            assert_same_bits(train(kind, device, attached), expected)
            assert any(name.endswith(": addmm") for name in recomputed_names(handles[0].runtime))

            torch.compiler.reset()
            compiler = QuickCompiler()
            assert_same_bits(train(kind, device, attached, compiler), expected)
            assert compiler.saved_bytes
            assert saved_stats(handles[-1].runtime)["offloaded_bytes"] > 0
    report["pinned_limit"] = runtime(device).stats()["pinned_pool"]["limit_bytes"]
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(report))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
