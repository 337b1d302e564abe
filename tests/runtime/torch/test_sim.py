"""The stand-in itself: it computes what the CPU does, and catches planted races."""

import contextlib
import copy
import io

import pytest
import torch
from helpers import assert_same_bits, current_stream, delay, new_stream, on_stream, runtime
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.sim


@contextlib.contextmanager
def finds(race):
    """Demands the race, whether or not it is raised."""
    with contextlib.suppress(RuntimeError):
        yield
    torch.sim.synchronize()
    races = torch.sim.take_races()
    assert races
    assert race in races[0]


def race_unless(ordered, race):
    return contextlib.nullcontext() if ordered else finds(race)


both_ways = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "racing"])


def test_training_gives_the_bits_of_the_cpu(device):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(144, 8)]
    model, x = nn.Sequential(*layers, nn.LayerNorm(8)), torch.randn(5, 3, 8, 8)

    def train(device):
        trained = copy.deepcopy(model).to(device)
        optimizer = torch.optim.AdamW(trained.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            trained(x.to(device))[[0, 2], 1:].square().sum().backward()
            optimizer.step()
        return list(trained.state_dict().values())

    assert_same_bits(train(device), train("cpu"))


def test_mixed_devices_are_refused(device):
    x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(()).add_(x[0])
    assert (x[torch.tensor([1, 2])] * torch.tensor(3.0)).tolist() == [3, 3]


def test_copies_convert_and_broadcast(device):
    source = torch.arange(12.0).view(3, 4)
    there = torch.empty(2, 4, 3, dtype=torch.float64, device=device).copy_(source.t())
    back = torch.empty(2, 3, 4, dtype=torch.int32).transpose(1, 2).copy_(there)
    assert back.tolist() == [source.t().tolist()] * 2


def test_conjugate_and_negative_views_are_resolved(device):
    z = torch.tensor([1 + 2j], device=device).conj()
    assert ((z * 2).tolist(), z.cpu().tolist(), (z.imag * 2).tolist()) == ([2 - 4j], [1 - 2j], [-4])


def test_synchronize_waits_for_every_stream(device):
    with on_stream(device, new_stream(device)):
        x = torch.ones(3, device=device)
    torch.sim.synchronize()
    assert x.sum().item() == 3


def test_resizing_and_saving_keep_the_bytes(device):
    x, file = torch.arange(4, device=device), io.BytesIO()
    torch.save(x.resize_(1000), file)
    file.seek(0)
    loaded = torch.load(file)
    assert (loaded.device, loaded[:4].tolist()) == (device, [0, 1, 2, 3])


def test_fresh_memory_is_poisoned(device):
    torch.ones(64, device=device)
    assert torch.empty(64, device=device).isnan().all()


def test_checkpointing_replays_the_devices_own_random_numbers(device):
    x, cpu_state = torch.ones(256, device=device, requires_grad=True), torch.get_rng_state()
    y = checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 256
    assert torch.equal(x.grad, 2 * y)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_autocast_lowers_products(device):
    with torch.autocast("sim", torch.bfloat16):
        y = nn.Linear(4, 4, device=device)(torch.ones(4, device=device))
        assert (y.dtype, y.softmax(0).dtype) == (torch.bfloat16, torch.float32)


@both_ways
def test_reading_another_streams_result(device, ordered):
    x, side = torch.ones(8, device=device), new_stream(device)
    if ordered:
        side.wait_stream(current_stream(device))
    with race_unless(ordered, '"aten::mul" on stream "torch'), on_stream(device, side):
        assert (x * 2).sum().item() == 16


@both_ways
def test_freeing_what_another_stream_reads(device, ordered):
    x, side = torch.ones(8, device=device), new_stream(device)
    side.wait_stream(current_stream(device))
    with on_stream(device, side):
        x.sum()
    if ordered:
        x.record_stream(side)
    with race_unless(ordered, '"free" on stream "default"'):
        del x


def test_backward_follows_the_streams_of_forward(device):
    x, side = torch.ones(8, device=device, requires_grad=True), new_stream(device)
    y = x + 1
    side.wait_stream(current_stream(device))
    with on_stream(device, side):
        z = y * 3
    seen = []
    z.grad_fn.register_hook(lambda *_: seen.append(current_stream(device)))
    current_stream(device).wait_stream(side)
    z.sum().backward()
    assert (seen, x.grad.tolist()) == ([side], [3] * 8)


def test_a_download_is_late_though_later_kernels_have_their_results(device):
    x, host = torch.ones(8, device=device), torch.zeros(8).pin_memory()
    delay(device)
    host.copy_(x, non_blocking=True)
    done = current_stream(device).record_event()
    y = x + 1
    assert not any(done.query() for _ in range(20))
    assert host.numpy().sum() == 0
    assert y.sum().item() == 16
    assert host.numpy().sum() == 8


@both_ways
def test_reading_a_download_on_the_host(device, ordered):
    host = torch.ones(8, device=device).to("cpu", non_blocking=True)
    if ordered:
        current_stream(device).synchronize()
    with race_unless(ordered, "on the host reads"):
        assert host.sum() == 8


@both_ways
@pytest.mark.parametrize("through_numpy", [False, True])
def test_refilling_the_source_of_an_upload(device, ordered, through_numpy):
    host = torch.ones(8).pin_memory()
    total = host.to(device, non_blocking=True).sum()
    if ordered:
        current_stream(device).synchronize()
    with race_unless(ordered, "the host"):
        host.numpy().fill(0) if through_numpy else host.zero_()
        assert total.item() == 8


def test_pinned_memory_is_not_reused_under_a_copy(device):
    delay(device)
    copies = [torch.full((64,), i).pin_memory().to(device, non_blocking=True) for i in range(20)]
    assert [x[0].item() for x in copies] == list(range(20))


def test_ferry_shares_the_device(device):
    model = nn.Linear(8, 8, device=device)
    runtime(device).move(model, "pinned")
    assert model.weight.is_pinned()
    delay(device)
    model.weight.to(device, non_blocking=True)
    with finds("on the host writes"):
        model.weight.detach().zero_()
