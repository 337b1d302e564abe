"""Copies, aliases and other users of streamed weights. The oracle is a resident twin."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import delay
from torch import nn
from weight_fixtures import Block, run, same_gradients, same_weights, stack, twins

import ferry


@pytest.fixture
def x(device):
    return torch.randn(4, 8, 64, device=device)


@pytest.fixture
def models(device):
    plain, model = twins(stack(3), device)
    ferry.Runtime(device=device).stream_weights(model, 2 * Block.NBYTES)
    return plain, model


def train(model, x):
    model.zero_grad()
    run(model, x)
    torch.optim.SGD(model.parameters(), 1e-4).step()


@pytest.mark.parametrize(
    "take", [torch.Tensor.cpu, lambda t: t.to("cpu"), lambda t: t.to("cpu", torch.float32)]
)
def test_a_copy_to_the_cpu_is_a_snapshot(models, x, take):
    kept = [[take(value) for value in each.state_dict().values()] for each in models]
    for each in models:
        train(each, x)
    assert all(map(torch.equal, *kept))


def test_a_gradient_flows_through_a_copy_to_the_cpu(models, x):
    for each in models:
        (each(x).sum().cpu() + each[1].up.weight.cpu().square().sum()).backward()
    assert same_gradients(*models)


def test_numpy_and_a_move_to_the_cpu_keep_the_weights_memory(models):
    weight = models[1][0].up.weight
    address = weight.data_ptr()
    assert weight.detach().numpy().ctypes.data == address
    assert models[1].cpu().share_memory()[0].up.weight.data_ptr() == address


@pytest.mark.parametrize("change", ["train", "load"])
def test_sharing_with_another_process_is_refused_and_undone(models, x, change):
    plain, model = models
    for value in model.state_dict().values():
        value.share_memory_()
    if change == "load":
        state = stack(3).state_dict()
        for each in models:
            each.load_state_dict(state)
    with pytest.raises(ferry.Error, match="send copies"):
        model(x)
    for each in models:
        train(each, x)
    assert same_weights(model, plain)
    assert torch.equal(run(model, x), run(plain, x))


@pytest.mark.streams
def test_copies_to_and_from_pinned_tensors_keep_stream_order(models, device):
    results = []
    for each in models:
        weight, pinned = each[0].up.weight.data, torch.zeros(64, 64).pin_memory()
        ones = torch.ones(64, 64, device=device)
        delay(device, 5)
        weight.copy_(pinned.copy_(ones, non_blocking=True), non_blocking=True)
        delay(device, 5)
        uploaded = pinned.to(device, non_blocking=True)
        pinned.copy_(each[1].up.weight.data, non_blocking=True)
        results += [uploaded.cpu(), weight.cpu()]
    assert all(result.eq(1).all() for result in results)


def test_random_numbers_and_arithmetic_are_the_devices(models):
    for each in models:
        torch.manual_seed(1)
        each[0].up.reset_parameters()
        weight = each[1].up.weight.data
        weight.add_(torch.randn_like(weight), alpha=0.3).sin_()
        torch._foreach_exp_([weight])
    assert same_weights(*models)


@pytest.mark.streams
@pytest.mark.parametrize("foreign", [False, True])
def test_tying_through_data_is_refused(models, x, foreign):
    model = models[1]
    if foreign:
        model[2].up.weight.data = torch.ones(64, 64)
    model[0].up.weight.data = model[2].up.weight.data
    with pytest.raises(ferry.Error, match=r'"0.up.weight" .* "2.up.weight"; tie weights before'):
        model(x)


def test_the_model_runs_on_after_a_functional_call(models, x):
    plain, model = models
    torch.func.functional_call(model, dict(plain.named_parameters()), x)
    assert torch.equal(run(model, x), run(plain, x))


@pytest.mark.parametrize("intruder", ["same block", "other block", "backward"])
def test_a_second_threads_pass_is_refused_and_the_first_is_right(device, x, intruder):
    plain, model = twins(nn.Sequential(*stack(3)), device)
    ferry.Runtime(device=device).stream_weights(model, Block.NBYTES)
    loss = model(x).sum()
    inside, resume = threading.Event(), threading.Event()

    def pause(*arguments):
        inside.set()
        assert resume.wait(60)

    with ThreadPoolExecutor(1) as pool, model[0].up.register_forward_hook(pause):
        output = pool.submit(model, x)
        assert inside.wait(60)
        try:
            with pytest.raises(ferry.Error, match="another thread"):
                loss.backward() if intruder == "backward" else model[intruder != "same block"](x)
        finally:
            resume.set()
        assert torch.equal(output.result(), plain(x))
    assert torch.equal(run(model, x), run(plain, x))
