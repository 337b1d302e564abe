"""Batches to the device through a ring of pinned slots."""

import pytest
import torch
from helpers import assert_same_bits, delay

import ferry

FIELDS = [ferry.Field("tokens", torch.int32, 64), ferry.Field("weights", torch.bfloat16, 8)]


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def test_more_batches_than_slots_arrive_intact_behind_a_stalled_stream(rt):
    staging, tokens = rt.staging(FIELDS, slots=2), torch.zeros(4, 16, dtype=torch.int32)
    delay(rt.device)
    batches = [staging.upload({"tokens": tokens.fill_(i)}) for i in range(10)]
    for i, batch in enumerate(batches):
        assert list(batch) == ["tokens"]
        assert (batch["tokens"].device, batch["tokens"].shape) == (rt.device, (4, 16))
        assert batch["tokens"].eq(i).all()
    assert rt.stats()["loader"]["batches"] == 10


def test_strided_empty_and_scalar_fields(rt):
    staging = rt.staging(FIELDS)
    matrix = torch.arange(48, dtype=torch.int32).view(6, 8)
    for tokens in (matrix.t(), matrix[2:, 1::3], matrix[:0], matrix[3, 3]):
        assert_same_bits([staging.upload({"tokens": tokens})["tokens"]], [tokens])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"weights": torch.ones(9, dtype=torch.bfloat16)}, '"weights".* 9 .* 8'),
        ({"weights": torch.ones(2)}, '"weights".*float32'),
        ({"labels": torch.ones(2)}, '"labels".*tokens, weights'),
    ],
)
def test_a_bad_field_is_named_and_costs_no_slot(rt, batch, message):
    staging, tokens = rt.staging(FIELDS, slots=1), torch.ones(3, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        staging.upload({"tokens": tokens, **batch})
    assert staging.upload({"tokens": tokens})["tokens"].tolist() == [1, 1, 1]


def test_fixed_addresses_are_overwritten_after_their_readers(rt):
    staging = rt.staging(FIELDS)
    fixed, seen = torch.zeros(64, dtype=torch.int32, device=rt.device), []
    for i in range(4):
        tokens = torch.full((64,), i, dtype=torch.int32)
        batch = staging.upload({"tokens": tokens}, into={"tokens": fixed})
        assert batch["tokens"].data_ptr() == fixed.data_ptr()
        delay(rt.device, 5)
        seen.append(fixed.clone())
    assert [tensor.unique().tolist() for tensor in seen] == [[0], [1], [2], [3]]


def test_overwriting_a_saved_fixed_address_raises_in_backward(rt):
    fixed = torch.ones(8, dtype=torch.bfloat16, device=rt.device)
    loss = (torch.ones_like(fixed, requires_grad=True) * fixed).sum()
    rt.staging(FIELDS).upload({"weights": fixed.cpu() * 2}, into={"weights": fixed})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_fields_come_from_the_config(device):
    field = {"name": "x", "dtype": torch.int64, "max_elements": 4}
    staging = ferry.Runtime({"loader": {"fields": [field]}}, device).staging()
    assert staging.fields == (("x", torch.int64, 4),)
    assert staging.upload({"x": torch.arange(3)})["x"].tolist() == [0, 1, 2]


def fill_late(host, value, device, stream):
    """Queues a copy into the pinned `host` that runs long after this returns."""
    with stream:
        origin = torch.full_like(host, value, device=device)
        delay(device)
        host.copy_(origin, non_blocking=True)


@pytest.mark.streams
def test_an_upload_waits_for_a_copy_that_fills_its_tensor(rt):
    tokens = torch.zeros(64, dtype=torch.int32).pin_memory()
    staging = rt.staging(FIELDS)
    fill_late(tokens, 5, rt.device, torch.Stream(rt.device))
    assert staging.upload({"tokens": tokens})["tokens"].tolist() == [5] * 64


@pytest.mark.streams
def test_a_slot_is_sent_after_a_copy_that_fills_it(rt):
    with rt.staging(FIELDS).acquire() as slot:
        fill_late(slot.resize("tokens", 64), 5, rt.device, torch.Stream(rt.device))
        assert slot.submit()["tokens"].tolist() == [5] * 64


@pytest.mark.streams
def test_a_slot_is_not_refilled_under_a_copy_that_reads_it(rt):
    staging, side, seen = rt.staging(FIELDS, slots=1), torch.Stream(rt.device), []
    for i in range(4):
        with staging.acquire() as slot, side:
            delay(rt.device, 5)
            seen.append(slot.resize("tokens", 64).fill_(i).to(rt.device, non_blocking=True))
    side.synchronize()
    assert [tensor.tolist() for tensor in seen] == [[i] * 64 for i in range(4)]
