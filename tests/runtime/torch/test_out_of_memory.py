"""Batch-size finders know an out-of-memory error by its words."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferry

TIGHT = {"saved_tensors": {"device_budget": "100KB"}, "pinned_pool": {"limit": "2MiB"}}


def train(rt, rows):
    x = torch.ones(rows, 64, device=rt.device, requires_grad=True)
    y = x
    with rt.saved_tensors():
        for _ in range(12):
            y = y.sin()
    y.sum().backward()
    return rows


def overfill_a_buffer(rt):
    rt.buffers.allocate("small", 8, torch.float32).add(torch.ones(9, device=rt.device))


def overfill_the_device(rt):
    # A failed malloc moves its thread to an arena that glibc does not trim, which would upset
    # the tests that measure this process's memory.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(rt.buffers.allocate, "huge", 1 << 44, torch.float32).result()


@pytest.mark.parametrize(
    "overfill",
    [
        lambda rt: train(rt, 2048),
        lambda rt: rt.pin(torch.nn.Linear(1024, 1024)),
        lambda rt: rt.to_host(torch.ones(1 << 20, device=rt.device)),
        overfill_a_buffer,
        overfill_the_device,
    ],
)
def test_every_lack_of_memory_has_the_words_of_pytorchs_own(device, overfill):
    with pytest.raises(ferry.OutOfMemoryError) as caught:
        overfill(ferry.Runtime(TIGHT, device))
    (text,) = caught.value.args
    assert text.count("CUDA out of memory. ") == 1


def test_running_out_of_files_is_no_reason_for_a_smaller_batch(tmp_path):
    path = tmp_path / "text"
    path.write_text("some words")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(ferry.Error) as caught:
            ferry.TokenSource(os.fspath(path))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Too many open files" in str(caught.value)
    assert "out of memory" not in str(caught.value)


def test_accelerate_finds_a_batch_that_fits(device):
    utils = pytest.importorskip("accelerate.utils")
    rt = ferry.Runtime(TIGHT, device)
    find = utils.find_executable_batch_size(lambda rows: train(rt, rows), 2048)
    # Twelve tensors of this many rows fill most of the limit: failures have left nothing behind.
    assert 400 < find() < 2048


def test_lightning_recognises_the_pinned_limit(device):
    memory = pytest.importorskip("lightning.pytorch.utilities.memory")
    with pytest.raises(ferry.Error) as caught:
        train(ferry.Runtime(TIGHT, device), 2048)
    assert memory.is_oom_error(caught.value)
