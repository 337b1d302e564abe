"""Saved tensors that the program, an operator or a CUDA graph holds and writes to."""

import contextlib
import warnings

import pytest
import torch
from helpers import (
    assert_same_bits,
    current_stream,
    delay,
    new_stream,
    on_stream,
    runtime,
    saved_stats,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import ferry

N = 1 << 14
MIB = 1 << 20
SETTINGS = {
    "offloaded": {"budget": 0},
    "planned": {"budget": 8 * N},
    "compressed": {"budget": 64 * N, "compression": "LOSSLESS"},
    "placed": {"rules": [{"tag": "*", "placement": "OFFLOAD"}]},
}


def others(x):
    """Saves enough to push what came before off the device."""
    return (x * 2).sin().sin().sin().sin().sum()


def rrelu(x):
    return functional.rrelu(x * 1, training=True).sum()


def rrelu_in_place(x):
    return functional.rrelu_(x * 1, training=True).sum()


def running_statistics(x):
    rows = (x * 1).view(4, -1)
    mean, variance = torch.zeros(2, N // 4, device=x.device).unsafe_chunk(2)
    frozen = functional.batch_norm(rows, mean[0], variance[0].add_(1))
    loss = frozen.sin().sum() + others(x)
    return loss + functional.batch_norm(rows, mean[0], variance[0], training=True).sum()


def written_through_data(x):
    a = x * 2
    loss = a.sin().sum() + others(x)
    a.data.clamp_(-1, 1)
    return loss


def saved_again_after_a_write(x):
    a = x * 2
    loss = a.sin().sum() + others(x)
    a.data.mul_(3)
    return loss + a.cos().sum()


def written_through_its_storage(x):
    a = x * 2
    loss, storage = a.sin().sum(), a.untyped_storage()
    del a
    loss = loss + others(x)
    storage.copy_((x.detach() * 5).untyped_storage())
    return loss


def emptied_and_filled_again(x):
    a = x * 2
    loss = a.sin().sum() + others(x)
    a.untyped_storage().resize_(0)
    loss = loss + others(x)
    a.untyped_storage().resize_(4 * N)
    a.data.copy_(x.detach() * 5)
    return loss


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a * 1

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].data.mul_(3)
        return grad


def written_in_backward(x):
    a = x * 2
    return a.sin().sum() + others(x) + Overwriting.apply(a).sum()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "forward",
    [
        rrelu,
        rrelu_in_place,
        running_statistics,
        written_through_data,
        saved_again_after_a_write,
        written_through_its_storage,
        emptied_and_filled_again,
        written_in_backward,
    ],
)
def test_a_write_that_autograd_does_not_see_reaches_backward(device, forward, setting):
    rt = runtime(device, **SETTINGS[setting])

    def gradient(step, hooks):
        torch.manual_seed(step)
        x = torch.randn(N, device=device, requires_grad=True)
        with hooks, rt.scope("all"):
            loss = forward(x) + others(x)
        return torch.autograd.grad(loss, x)

    for step in range(3):
        expected = gradient(step, contextlib.nullcontext())
        assert_same_bits(gradient(step, rt.saved_tensors()), expected)
    stats = saved_stats(rt)
    assert stats["offloaded_bytes"] + stats["codec_input_bytes"] > 0


def test_a_write_after_forward_reaches_backward(device):
    x = torch.randn(N, device=device, requires_grad=True)
    scale = torch.ones(N, device=device)
    with runtime(device, 0).saved_tensors():
        loss = (x * scale).sum() + 0 * others(x)
    scale.data.fill_(5)
    del scale
    assert torch.autograd.grad(loss, x)[0].eq(5).all()


@pytest.mark.streams
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("setting", SETTINGS)
def test_halves_of_a_storage_are_written_and_saved_on_two_streams(device, setting):
    x = torch.randn(N, device=device, requires_grad=True)
    rt, side = runtime(device, **SETTINGS[setting]), new_stream(device)
    with rt.saved_tensors(), rt.scope("all"):
        first, second = torch.empty(2 * N, device=device).unsafe_chunk(2)
        side.wait_stream(current_stream(device))
        loss = (x * first.fill_(2)).sum()
        with on_stream(device, side):
            delay(device)
            late = (x * second.fill_(3)).sum()
        del first, second
        loss = loss + 0 * others(x)
    current_stream(device).wait_stream(side)
    assert torch.autograd.grad(loss + late, x)[0].eq(5).all()


def test_memory_that_a_tensor_only_borrows_is_never_moved(device):
    x = torch.randn(N, device=device, requires_grad=True)
    owner = torch.ones(N, device=device)
    # As a replayed CUDA graph makes its outputs.
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, 4 * N)
    borrowed = torch.empty(0, device=device).set_(storage)
    with runtime(device, 0).saved_tensors():
        loss = (x * borrowed).sum()
        del borrowed, storage
        loss = loss + 0 * others(x)
    owner.fill_(5)
    assert torch.autograd.grad(loss, x)[0].eq(5).all()


def test_what_the_compiler_follows_while_it_builds_graphs_is_never_moved(device, monkeypatch):
    monkeypatch.setattr(ferry._saved_tensors.hooks, "is_building_graphs", lambda _: True)
    x = torch.randn(N, device=device, requires_grad=True)
    rt = runtime(device, 0)
    with rt.saved_tensors():
        output = x * 2
        followed = StorageWeakRef(output.untyped_storage())
        loss = output.sin().sum() + others(x)
        del output
    assert not followed.expired()
    assert saved_stats(rt)["retained_bytes"] == 4 * N
    loss.backward()
    assert followed.expired()


def test_a_retained_graph_is_offloaded_only_once(device):
    x = torch.randn(N, device=device, requires_grad=True)
    rt = runtime(device, 0)
    with rt.saved_tensors():
        loss = others(x)
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert saved_stats(rt)["cpu_copies"] == 4


def test_what_a_differentiated_backward_saves_again_leaves_the_device(device):
    x = torch.randn(N, device=device, requires_grad=True)
    rt = runtime(device, 0)

    def penalty(hooks):
        # A worker thread of autograd would hold the result for a moment after it returns.
        with hooks, torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(others(x), x, create_graph=True)[0].square().sum()

    loss = penalty(rt.saved_tensors())
    assert saved_stats(rt)["retained_bytes"] == 0
    expected = torch.autograd.grad(penalty(contextlib.nullcontext()), x)
    assert_same_bits(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("holder", ["nothing", "list", "list until the end"])
def test_holds_that_defeat_the_budget_warn_once(device, holder):
    x = torch.ones(MIB, device=device, requires_grad=True)
    rt = runtime(device, 8 * MIB)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with rt.saved_tensors():
                outputs = [x * 2]
                for _ in range(12):
                    outputs.append(outputs[-1].relu())
                    if holder == "nothing":
                        del outputs[0]
                loss = outputs[-1].sum()
                if holder != "list":
                    outputs.clear()
            loss.backward()
    held = saved_stats(rt)["peak_held_bytes"]
    assert held <= 8 * MIB if holder == "nothing" else held == 40 * MIB
    if holder == "nothing":
        assert not caught
    else:
        (warning,) = caught
        assert "40.00 MiB of that could not go back" in str(warning.message)
        assert (warning.category, warning.filename) == (RuntimeWarning, __file__)


def blocks(device):
    torch.manual_seed(0)
    layers = (
        torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256))
        for _ in range(3)
    )
    return torch.nn.ModuleList(layers).to(device)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["reduce-overhead", "callables"])
def test_blocks_that_run_as_cuda_graphs(device, graphs):
    def train(hooks):
        torch.compiler.reset()
        model, gradients = blocks(device), []
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        if graphs == "callables":
            samples = [(torch.ones(512, 256, device=device, requires_grad=True),) for _ in model]
            with hooks():
                graphed = torch.cuda.make_graphed_callables(tuple(model), tuple(samples))
        else:
            graphed = [torch.compile(block, mode=graphs) for block in model]
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            model.zero_grad(set_to_none=False)
            x = torch.randn(512, 256, device=device, requires_grad=True)
            with hooks():
                for block in graphed:
                    x = x + block(x).sin()
            x.square().mean().backward()
            gradients += [parameter.grad.clone() for parameter in model.parameters()]
        return gradients

    expected = train(contextlib.nullcontext)
    for setting in ("offloaded", "compressed"):
        assert_same_bits(train(runtime(device, **SETTINGS[setting]).saved_tensors), expected)


@pytest.mark.gpu
def test_what_a_captured_forward_saves_follows_its_replays(device):
    x = torch.randn(N, device=device, requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    warns = pytest.warns(RuntimeWarning, match="stays on the device")
    with warns, runtime(device, 0).saved_tensors(), torch.cuda.graph(graph):
        loss = others(x)
    for _ in range(2):
        x.data.mul_(2)
        graph.replay()
        torch.cuda.synchronize()
        actual = torch.autograd.grad(loss, x, retain_graph=True)
        assert_same_bits(actual, torch.autograd.grad(others(x), x))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0, "unlimited"])
def test_a_whole_step_can_be_captured(device, budget):
    x = torch.randn(N, device=device, requires_grad=True)
    rt, graph, side = runtime(device, budget), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def gradient(hooks):
        with hooks:
            loss = others(x)
        return torch.autograd.grad(loss, x)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradient(rt.saved_tensors())
    with torch.cuda.graph(graph, stream=side):
        captured = gradient(rt.saved_tensors())
    x.data.mul_(2)
    graph.replay()
    assert_same_bits(captured, gradient(contextlib.nullcontext()))
