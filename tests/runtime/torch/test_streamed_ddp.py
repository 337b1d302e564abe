"""Streamed weights under DistributedDataParallel, with a stand-in for the other rank."""

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed import fake_pg
from weight_fixtures import Block, run, same_weights, stack, twins

import ferry

pytestmark = pytest.mark.streams


@pytest.fixture(autouse=True)
def group(device):
    distributed.Backend.register_backend(
        "stand_in", fake_pg._create_fake_pg, extended_api=True, devices=["cpu", device.type]
    )
    distributed.init_process_group("stand_in", rank=0, world_size=2, store=fake_pg.FakeStore())
    yield
    distributed.destroy_process_group()


def triple(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer().mul_(3))
    return future


def wrap(model):
    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapped.register_comm_hook(None, triple)
    return wrapped


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(3):
        run(model, x)
        optimizer.step()
        optimizer.zero_grad()


def test_frozen_blocks_stream_beside_parameters_that_train(device):
    x, model = torch.randn(4, 8, 64, device=device), stack(4)
    model[:3].requires_grad_(False)
    plain, model = twins(model, device)
    wrapped = wrap(model.to(device))
    ferry.Runtime(device=device).stream_weights(model[:3], Block.NBYTES)
    train(wrap(plain), x)
    train(wrapped, x)
    assert same_weights(model, plain)


@pytest.mark.parametrize("wrap_first", [False, True])
def test_a_streamed_weight_is_never_left_out_of_the_reduction(device, wrap_first):
    x, model = torch.randn(4, 8, 64, device=device), stack(3).to(device)
    wrapped = wrap(model) if wrap_first else None
    ferry.Runtime(device=device).stream_weights(model, Block.NBYTES)
    with pytest.raises(ferry.Error, match=r'"0\..*DistributedDataParallel'):
        train(wrapped or wrap(model), x)
