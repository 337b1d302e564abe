"""The replacements for saved_tensors.py, pinned_staging.py and future_tensors.py."""

import inspect

import pytest
import torch
from helpers import assert_same_bits, delay, saved_stats

from ferry import compat

N = 1 << 18
MIB = 1 << 20


@pytest.fixture
def stream(device):
    return torch.get_device_module(device).Stream()


def loss_of(x):
    return (x * x).sin().sin().sin().sin().sum()


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (compat.BudgetedSavedTensors, "resident_tensors keep_bytes"),
        (compat.AsyncSavedTensors, ""),
        (compat.storage_key, "tensor"),
        (compat.PinnedBatchStaging, "max_tokens max_cu_seqlens_rows device"),
        (compat.PinnedBatchStaging.upload, "self inputs targets cum_seqlens ngram_ids"),
        (compat.PinnedSlot, "inputs targets cum_seqlens ngram_ids uploaded"),
        (compat.FutureTensors.device_to_host, "xs_device d2h_stream"),
        (compat.DelayedDeviceHostHandler.step, "self compute_on_device postprocess_on_host"),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_budgeted_hooks_report_their_own_step_and_learn_across_objects(device):
    x = torch.randn(N, device=device, requires_grad=True)
    expected = torch.autograd.grad(loss_of(x), x)
    planned = saved_stats(compat.runtime(device))["planned_steps"]
    for _ in range(6):
        hooks = compat.BudgetedSavedTensors([x], keep_bytes=2 * MIB)
        assert isinstance(hooks, torch.autograd.graph.saved_tensors_hooks)
        assert (hooks.retained_bytes, hooks.resident_hits, hooks.cpu_copies) == (0, 0, 0)
        with hooks:
            loss = loss_of(x)
        assert_same_bits(torch.autograd.grad(loss, x), expected)
        assert hooks.resident_hits == 2
        assert 0 < hooks.retained_bytes <= 2 * MIB
        assert hooks.cpu_copies == 4 - hooks.retained_bytes // MIB
    hooks.retained_bytes = hooks.resident_hits = hooks.cpu_copies = 0
    assert (hooks.retained_bytes, hooks.resident_hits, hooks.cpu_copies) == (0, 0, 0)
    assert saved_stats(compat.runtime(device))["planned_steps"] > planned


def test_two_budgeted_hooks_have_a_budget_each_and_it_comes_back(device):
    x = torch.randn(N, device=device, requires_grad=True)
    both = [compat.BudgetedSavedTensors(keep_bytes=4.0 * MIB) for _ in range(2)]
    for _ in range(3):
        losses = []
        for hooks in both:
            with hooks:
                losses.append(loss_of(x))
        sum(losses).backward()
    assert [hooks.cpu_copies for hooks in both] == [0, 0]
    with pytest.raises(ValueError, match="nonnegative"):
        compat.BudgetedSavedTensors(keep_bytes=-1)


@pytest.mark.parametrize("hooks", [compat.AsyncSavedTensors, compat.BudgetedSavedTensors])
def test_offloading_hooks_are_exact_and_notice_in_place_changes(device, hooks):
    x = torch.randn(N, device=device, requires_grad=True)
    before = saved_stats(compat.runtime(device))["offloaded_bytes"]
    with hooks():
        loss = loss_of(x)
    assert saved_stats(compat.runtime(device))["offloaded_bytes"] - before == 4 * MIB
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(loss_of(x), x))
    with hooks():
        a = x * 2
        loss = a.sin().sum()
    a.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def batch(value, tokens=8):
    dtypes = [torch.int32, torch.int64, torch.int32, torch.int32]
    sizes = [tokens, tokens, 3, 2 * tokens]
    return [torch.full((n,), value, dtype=dtype) for n, dtype in zip(sizes, dtypes, strict=True)]


def test_staging_goes_round_its_ring(device):
    staging = compat.PinnedBatchStaging(16, 4, device)
    delay(device)
    uploads = [staging.upload(*batch(i)) for i in range(40)]
    for i, upload in enumerate(uploads):
        assert isinstance(upload, tuple)
        assert {tensor.device for tensor in upload} == {staging.device}
        assert_same_bits(upload, batch(i))
    assert staging.next_slot == 40 % compat.PINNED_BATCH_SLOTS
    assert [slot.ngram_ids.numel() for slot in staging.slots] == [32] * compat.PINNED_BATCH_SLOTS


def test_a_batch_that_does_not_fit_is_named_and_loses_no_slot(device):
    staging = compat.PinnedBatchStaging(16, 2, device)
    with pytest.raises(AssertionError, match="cum_seqlens"):
        staging.upload(*batch(1))
    assert staging.next_slot == 0


def test_a_future_is_read_once(device, stream):
    future = compat.FutureTensors.device_to_host(torch.ones(2, device=device), d2h_stream=stream)
    assert future.wait().tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="more than once"):
        future.wait()
    with pytest.raises(ValueError, match="at least one tensor"):
        compat.FutureTensors.device_to_host({"step": 1}, d2h_stream=stream)


def test_the_handler_is_one_step_late_and_survives_a_failing_callback(device, stream):
    handler, seen = compat.DelayedDeviceHostHandler(d2h_stream=stream), []

    def postprocess(values):
        if values["step"] == 1:
            raise KeyError("once")
        seen.append((values["step"], values["x"].item()))

    def step(i):
        values = None if i is None else {"step": i, "x": torch.tensor(10 * i, device=device)}
        handler.step(compute_on_device=lambda: values, postprocess_on_host=postprocess)

    step(0)
    assert seen == []
    step(1)
    with pytest.raises(KeyError):
        step(2)
    for i in (3, None, None):
        step(i)
    assert seen == [(0, 0), (3, 30)]
