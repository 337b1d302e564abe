"""One runtime for each rank, under torchrun."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import run

import ferry


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_ddp_and_fsdp2_train_to_the_same_weights(backend, tmp_path):
    ranks = 2 if backend == "gloo" else min(2, torch.cuda.device_count())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    run([*torchrun, *options, Path(__file__).with_name("ranks.py"), backend, tmp_path])

    whole_host = ferry.Runtime(device="cpu").stats()["pinned_pool"]["limit_bytes"]
    for rank in range(ranks):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        for kind in ("ddp", "fsdp2"):
            assert report[kind]["offloaded_bytes"] > 0
            assert report[kind]["live_bytes"] == 0
        assert report["pinned_limit"] == pytest.approx(whole_host / ranks, rel=0.1)
