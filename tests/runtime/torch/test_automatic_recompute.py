"""saved_tensors.recompute: AUTO replays operations that nobody declared, and never wrongly."""

import contextlib
import ctypes
import gc
import weakref

import pytest
import torch
from helpers import (
    assert_same_bits,
    await_plan,
    deterministic,
    recomputed_names,
    runtime,
    saved_stats,
    synchronize,
)
from torch import nn
from torch.nn import functional

import ferry

STEPS = 6


def automatic(device, budget=0, **settings):
    """Has so little pinned memory that plans must recompute, and first steps wait for proofs."""
    saved = {"device_budget": str(budget), "recompute": "AUTO", **settings}
    return ferry.Runtime({"saved_tensors": saved, "pinned_pool": {"limit": "4MiB"}}, device)


def matrix(device, rows=512, columns=512):
    return (torch.randn(rows, columns) / columns**0.5).to(device).requires_grad_()


def gradients(step, leaves, context):
    """`step` is given the context for its forward pass, and runs backward too."""
    torch.manual_seed(1)
    for leaf in leaves:
        leaf.grad = None
    with deterministic():
        step(context)
    return [leaf.grad for leaf in leaves]


def check(rt, forward, leaves, steps=STEPS):
    """Compares steps with no plan and with one against plain PyTorch."""

    def step(context):
        with context():
            loss = forward().float().square().mean()
        loss.backward()

    check_steps(rt, step, leaves, steps)


def check_steps(rt, step, leaves, steps=STEPS):
    expected = gradients(step, leaves, contextlib.nullcontext)
    for _ in range(steps):
        assert_same_bits(gradients(step, leaves, rt.saved_tensors), expected)
        await_plan(rt)
    assert saved_stats(rt)["live_bytes"] == 0


def write_unseen(tensor):
    """Zeroes some elements as a custom kernel would, behind PyTorch's back."""
    synchronize(tensor.device)
    ctypes.memset(tensor.data_ptr(), 0, 256)


def test_chains_run_through_values_that_nobody_saved(device):
    w = matrix(device)

    def forward():
        x = w
        for _ in range(6):
            x = (functional.silu(x * 2 + 1) * (x - 3)).tanh()
        return x

    rt = automatic(device, "3MiB")
    check(rt, forward, [w])
    assert {"add", "mul", "silu", "sub", "tanh"} <= recomputed_names(rt)
    before = saved_stats(rt)
    check(rt, forward, [w], steps=1)
    assert saved_stats(rt)["recomputed_bytes"] > before["recomputed_bytes"]
    assert saved_stats(rt)["peak_device_bytes"] <= 3 << 20
    assert saved_stats(rt)["not_recomputed"] == []


def test_nothing_is_recorded_unless_asked(device):
    w = matrix(device)
    rt = runtime(device, 0)
    check(rt, lambda: (w * 2).sin().cos(), [w], steps=2)
    assert saved_stats(rt)["recomputed_bytes"] == 0


def test_in_place_operations_are_replayed_on_their_own_copy(device):
    w = matrix(device)

    def forward():
        x = w
        for _ in range(4):
            y = x * 1.5
            early = y + 1  # Reads the value that is then overwritten.
            y[:, :7] *= 3
            y += x
            x = y.relu_().sin() * early.cos()
        return x

    rt = automatic(device)
    check(rt, forward, [w])
    assert {"add_", "mul_", "relu_"} <= recomputed_names(rt)


@pytest.mark.parametrize("kind", ["dropout", "native_dropout"])
def test_dropout_is_replayed_with_its_random_state(device, kind):
    w = matrix(device)
    after = []

    def drop(x):
        if kind == "dropout":
            return functional.dropout(x, 0.3)
        return torch.native_dropout(x, 0.3, True)[0]

    def step(context):
        with context():
            x = w
            for _ in range(4):
                x = drop(x.sin()).cos()
        x.sum().backward()
        after.append(torch.rand(4, device=device))

    rt = automatic(device)
    check_steps(rt, step, [w])
    assert {"native_dropout", "bernoulli_"} & recomputed_names(rt)
    assert_same_bits(after, after[:1] * len(after))


def test_batch_norm_updates_its_statistics_once(device):
    def train(context):
        torch.manual_seed(0)
        layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for _ in "abc"]
        model = nn.Sequential(*(layer for block in layers for layer in block)).to(device)
        for _ in range(STEPS):
            with context(), deterministic():
                loss = model(torch.randn(8, 8, 32, 32).to(device)).square().mean()
            with deterministic():
                loss.backward()
        return [*model.buffers(), *(p.grad for p in model.parameters())]

    rt = automatic(device)
    assert_same_bits(train(rt.saved_tensors), train(contextlib.nullcontext))
    assert {"native_batch_norm", "cudnn_batch_norm"} & recomputed_names(rt)


def test_autocast_copies_of_weights_are_cast_again(device):
    weights = [matrix(device) for _ in range(6)]

    def forward():
        with torch.autocast(device.type, torch.bfloat16):
            x = weights[0][:16]
            for w in weights:
                x = functional.gelu(x @ w)
            return x

    rt = automatic(device)
    check(rt, forward, weights)
    assert "_to_copy" in recomputed_names(rt)


class Scribbling(torch.autograd.Function):
    """Overwrites its input in forward, and what it saved in backward, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(0.5)
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return x.data.mul_(gradient)


def test_what_a_custom_function_touches_is_opaque(device):
    w = matrix(device, 256)

    def forward():
        x = w * 3
        before = (x + 1).sin()
        return Scribbling.apply(x) * before * (x + 2).cos()

    rt = automatic(device)
    check(rt, forward, [w])
    assert "add" in recomputed_names(rt)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the host cannot write to a GPU's memory")
@pytest.mark.parametrize("target", ["result", "intermediate", "input"])
def test_an_unseen_write_is_found_before_a_replay_is_relied_on(device, target):
    w = matrix(device, 64)

    def forward():
        kept = w.cumsum(0)
        middle = kept * 2
        if target == "intermediate":
            write_unseen(middle)
        result = middle + 1
        loss = result.sin().sum() + (w * 5).cos().sum()
        if target != "intermediate":
            write_unseen(result if target == "result" else kept)
        return loss

    rt = automatic(device)
    check(rt, forward, [w])
    refusals = saved_stats(rt)["not_recomputed"]
    assert any("does not see" in refusal for refusal in refusals), refusals
    assert saved_stats(rt)["recomputed_bytes"] > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="the host cannot write to a GPU's memory")
def test_replays_are_proven_again_when_the_operations_change(device):
    w = matrix(device, 2048)
    rt = automatic(device, "18MiB")

    def forward(changed):
        loss = 0
        for index in range(8):
            x = w * 2 + index
            if changed and index == 0:
                write_unseen(x)
                x = x.neg()
            loss = loss + x.sin().sum()
        return loss

    check(rt, lambda: forward(False), [w])
    before = saved_stats(rt)["recomputed_bytes"]
    check(rt, lambda: forward(True), [w])
    assert 0 < before < saved_stats(rt)["recomputed_bytes"]
    assert saved_stats(rt)["not_recomputed"]


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("what", ["input", "bias", "result"])
def test_a_write_between_forward_and_backward_acts_as_without_ferry(device, what, through_data):
    w, start = matrix(device), torch.randn(512, 512).to(device)
    bias = nn.Parameter(torch.zeros(512).to(device))
    rt = automatic(device)

    def step(context, writes):
        x = start.clone()
        bias.data.fill_(0.25)
        with context():
            result = (w + x + bias) * 2
            loss = (result.sin() if through_data else result + 1).cos().tanh().sum()
        target = {"input": x, "bias": bias, "result": result}[what]
        if writes:
            with torch.no_grad():
                (target.data if through_data else target).add_(1)
        del x, result, target
        loss.backward()

    # The first write comes when a plan is being followed.
    check_steps(rt, lambda context: step(context, False), [w, bias])
    check_steps(rt, lambda context: step(context, True), [w, bias], steps=2)


@pytest.mark.parametrize("how", ["hook", "after a failed backward", "statistics"])
def test_a_late_write_to_a_buffer_reaches_no_replay(device, how):
    w = matrix(device, 2048)
    shift = nn.Parameter(torch.zeros(512).to(device), requires_grad=False)
    rt = automatic(device, "10MiB")

    def step(context, writes):
        shift.data.fill_(0.5)
        with context():
            loss = sum((w * index + shift).sin().sum() for index in range(1, 7))
        if writes and how == "hook":
            loss.register_hook(lambda _: shift.data.add_(1).new_ones(()))
        elif writes and how == "statistics":
            torch.batch_norm_update_stats(w.detach(), shift.data, shift.data.clone(), 0.5)
        elif writes:
            saved = w.exp()
            other = saved.sum()
            saved.add_(1)
            with pytest.raises(RuntimeError, match="inplace"):
                other.backward()
            shift.data.add_(1)
        loss.backward()

    if how == "statistics" and device.type == "sim":
        pytest.skip("sim has no such kernel")
    check_steps(rt, lambda context: step(context, False), [w])
    before = saved_stats(rt)["recomputed_bytes"]
    check_steps(rt, lambda context: step(context, True), [w], steps=1)
    assert saved_stats(rt)["recomputed_bytes"] > before


def test_steps_that_take_turns_with_other_operations_fit_the_pinned_limit(device):
    w = matrix(device)
    rt = automatic(device, "8MiB")

    def forward(padded):
        x = w
        for _ in range(12):
            x = x * 1.1
            x = (x.clone() if padded else x).sin().cos()
        return x

    for padded in [False] * 4 + [True, False] * 3:
        check(rt, lambda padded=padded: forward(padded), [w], steps=1)


def test_batched_gradients_replay_dropout(device):
    w = matrix(device, 1024)

    def step(context):
        with context():
            y = torch.native_dropout(w * 2, 0.5, True)[0].sin().sum(1)[:2]
        (rows,) = torch.autograd.grad(y, w, torch.eye(2).to(device), is_grads_batched=True)
        w.grad = rows.sum(0)

    rt = automatic(device)
    check_steps(rt, step, [w], steps=2)
    assert "native_dropout" in recomputed_names(rt)


@pytest.mark.no_sim("its proofs arrive too late for so small a step")
def test_a_step_with_no_room_does_not_replay_its_chains_for_every_use(device):
    w = matrix(device, 8)
    rt = runtime(device, 0, recompute="AUTO")

    def forward():
        x = w
        for _ in range(80):
            x = x.sin()
            synchronize(device)
        return x

    check(rt, forward, [w], steps=2)
    runs = sum(entry["runs"] for entry in saved_stats(rt)["recomputed"])
    assert runs < 2 * 4 * 80
    # On a GPU that others use, every proof may come too late, and Ferry then offloads.
    assert runs > 0 or device.type == "cuda"


def test_a_large_weight_that_changes_raises_once_and_is_then_kept(device):
    w = matrix(device, 64)
    table = nn.Parameter(torch.zeros(17 << 20).to(device), requires_grad=False)
    rt = automatic(device)

    def step(context):
        table.data.fill_(1)
        with context():
            loss = (w + table[:512]).sin().sum()
        table.data.fill_(2)
        loss.backward()

    synchronize(device)
    with contextlib.suppress(ferry.Error):
        gradients(step, [w], rt.saved_tensors)
    check_steps(rt, step, [w], steps=3)
    assert "weight that it reads changes" in saved_stats(rt)["not_recomputed"][0]


def test_a_graph_that_is_never_differentiated_spoils_nothing(device):
    w = matrix(device)
    rt = automatic(device)
    with rt.saved_tensors():
        abandoned = (w * 2).sin().sum()
    with torch.no_grad():
        w += 1
    del abandoned
    check(rt, lambda: (w * 2).sin(), [w])
    assert saved_stats(rt)["not_recomputed"] == []


def test_double_backward_and_retained_graphs(device):
    w = matrix(device, 128)

    def step(context):
        with context():
            y = (functional.softplus(w * 2) + 1).sin().sum()
            (slope,) = torch.autograd.grad(y, w, create_graph=True)
            loss = y + (slope * 3).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    rt = runtime(device, 0, recompute="AUTO")
    check_steps(rt, step, [w])


def test_one_context_may_enclose_the_whole_loop(device):
    def train(context):
        torch.manual_seed(0)
        w = matrix(device)
        with context():
            for _ in range(STEPS):
                ((w * 2).sin() + 1).cos().tanh().sum().backward()
                with torch.no_grad():
                    w -= 0.1 * w.grad
        return [w]

    rt = automatic(device)
    assert_same_bits(train(rt.saved_tensors), train(contextlib.nullcontext))
    assert saved_stats(rt)["steps"] == STEPS
    assert recomputed_names(rt)


def test_an_exception_in_forward_leaves_nothing_held(device):
    w = matrix(device)
    rt = automatic(device)
    x = w.cumsum(0)
    storage = weakref.ref(x.untyped_storage())
    with pytest.raises(RuntimeError, match="size"), rt.saved_tensors():
        (x * 2).sin() + torch.ones(3, device=device)
    del x
    gc.collect()
    assert storage() is None
    assert saved_stats(rt)["live_bytes"] == 0


def test_a_long_chain_with_no_blocks_is_cut_into_segments(device):
    w = matrix(device, 32)

    def forward():
        x = w
        for _ in range(700):
            x = x.sin() + 0.5
        return x

    rt = automatic(device, "4MiB")
    check(rt, forward, [w], steps=4)
    stats = saved_stats(rt)
    assert stats["peak_live_bytes"] > 40 << 20
    # Each value is made again about once in a step.
    assert stats["recomputed_bytes"] < 4 * 3 * stats["peak_live_bytes"]


@pytest.mark.sim
def test_proofs_do_not_make_the_host_wait(device):
    w = matrix(device)
    rt = runtime(device, 0, recompute="AUTO")
    rt.trim()
    before = torch.sim.forced_waits()
    torch.sim.delay()
    with rt.saved_tensors():
        loss = ((w * 2).sin() + 1).cos().sum()
    assert torch.sim.forced_waits() == before
    loss.backward()


@pytest.mark.parametrize("usual", [False, True])
def test_a_known_variation_of_the_operations_follows_the_plan(device, usual):
    # Tensors this small are quicker to multiply again than to copy.
    w = matrix(device, 64, 64)
    rt = runtime(device, 16 * w.nbytes, recompute="AUTO")

    def forward(padded):
        x = w
        for _ in range(12):
            x = ((x * 1.1).sin() * 2).cos()
            if padded:
                x.sum()
        return x

    def moved_in(padded):
        before = saved_stats(rt)
        check(rt, lambda: forward(padded), [w], steps=1)
        after = saved_stats(rt)
        keys = ("offloaded_bytes", "recomputed_bytes")
        return [(after[key] - before[key]) // w.nbytes for key in keys]

    # Its first step proves the new operations, and the next one those before them.
    for padded in [usual] * STEPS + [not usual, usual]:
        moved_in(padded)
    # A variation ends the chain that it begins in, and the plan may change between any two steps.
    pairs = [(moved_in(usual), moved_in(not usual)) for _ in range(3)]
    assert any(varied == pytest.approx(planned, abs=1) for planned, varied in pairs), pairs
