"""ferry.recompute."""

import contextlib
import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, runtime, saved_stats
from torch.utils.checkpoint import checkpoint

import ferry

ROWS, WIDTH = 256, 128
BYTES = ROWS * WIDTH * 4


class Norm(torch.nn.Module):
    """Like the RMS norm of `transformers`, it saves a wider copy of its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        wide = x.double()
        return self.weight * (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


@pytest.fixture
def x(device):
    return torch.randn(ROWS, WIDTH, device=device, requires_grad=True)


@pytest.fixture
def rt(device):
    return runtime(device, verify_recompute=True)


def forward(function, x, hooks=contextlib.nullcontext):
    torch.manual_seed(1)
    with hooks():
        return function(x * 2).sin().sum()


def check(function, x, rt):
    """Returns the bytes that were recomputed."""
    expected = torch.autograd.grad(forward(function, x), x)
    assert_same_bits(torch.autograd.grad(forward(function, x, rt.saved_tensors), x), expected)
    assert saved_stats(rt)["live_bytes"] == 0
    return saved_stats(rt)["recomputed_bytes"]


def test_only_the_input_is_kept_of_the_output_and_the_inner_saves(device, x, rt):
    norm = ferry.recompute(Norm().to(device))
    loss = forward(norm, x, rt.saved_tensors)
    assert saved_stats(rt)["retained_bytes"] == BYTES
    del loss
    assert check(norm, x, rt) >= 4 * BYTES


def test_marked_calls_chain_and_nest(device, x, rt):
    norm = ferry.recompute(Norm().to(device))
    both = ferry.recompute(lambda a: norm(a).tanh())
    assert check(lambda a: both(norm(a)), x, rt) > 0


def test_arguments_and_results_may_be_nested(x, rt):
    @ferry.recompute
    def gate(pair, *, scale):
        return {"out": (pair[0].sigmoid() * pair[1] * scale, "text"), "view": pair[0][1:]}

    def function(a):
        result = gate([a, a.cos()], scale=3)
        return result["out"][0][1:] * result["view"]

    assert check(function, x, rt) > 0


def test_a_method_may_be_marked(device, x, rt):
    class Marked(Norm):
        @ferry.recompute
        def forward(self, x):
            return super().forward(x)

    assert check(Marked().to(device), x, rt) > 0


def test_random_numbers_are_replayed_and_the_generator_is_left_alone(device, x, rt):
    dropout = ferry.recompute(torch.nn.Dropout(0.5))
    assert check(dropout, x, rt) > 0
    draws = []
    for hooks in (contextlib.nullcontext, rt.saved_tensors):
        loss = forward(dropout, x, hooks)
        torch.rand(3, device=device)
        loss.backward()
        draws.append(torch.rand(3, device=device))
    assert torch.equal(*draws)


def test_random_numbers_are_replayed_without_a_tensor_argument(device, x, rt):
    own = torch.Generator(device)
    noise = ferry.recompute(lambda source: torch.randn(x.shape, device=device, generator=source))
    assert check(lambda a: a * noise(None) * noise(own.manual_seed(2)), x, rt) == 2 * BYTES


def test_autocast_is_replayed(device, x, rt):
    layer = ferry.recompute(torch.nn.Linear(WIDTH, WIDTH, device=device))
    assert check(torch.autocast(device.type, torch.bfloat16)(lambda a: layer(a)), x, rt) > 0


def test_an_output_changed_in_place_is_saved_as_bytes(x, rt):
    double = ferry.recompute(lambda a: a * 2)
    assert check(lambda a: double(a).add_(1), x, rt) == 0


def test_a_mark_does_nothing_inside_a_checkpoint(device, x, rt):
    norm = ferry.recompute(Norm().to(device))
    assert check(lambda a: checkpoint(norm, a, use_reentrant=False), x, rt) == 0


def test_an_output_that_outlives_the_step_holds_no_input(x, rt):
    with rt.saved_tensors():
        kept = ferry.recompute(torch.tanh)(x * 2)
    kept.sum().backward()
    assert saved_stats(rt)["live_bytes"] == 0


def test_a_marked_module_keeps_its_state_and_can_be_copied(device, x, rt):
    norm = Norm().to(device)
    assert ferry.recompute(ferry.recompute(norm)) is norm
    assert list(norm.state_dict()) == ["weight"]
    for twin in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        twin.weight.data.zero_()
        assert twin(x).eq(0).all()
        assert check(twin, x, runtime(device)) > 0


def test_an_in_place_function_is_refused(x, rt):
    with pytest.raises(ValueError, match="in place"):
        forward(ferry.recompute(torch.nn.ReLU(inplace=True)), x, rt.saved_tensors)
    assert saved_stats(rt)["live_bytes"] == 0


def test_a_stateful_module_is_refused(device, x, rt):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = torch.nn.Buffer(torch.zeros((), device=device))

        def forward(self, x):
            return x * self.calls.add_(1)

    batch_norm = ferry.recompute(torch.nn.BatchNorm1d(WIDTH, device=device))
    with pytest.raises(ValueError, match=r"BatchNorm1d .* running statistics"):
        forward(batch_norm, x, rt.saved_tensors)
    with pytest.raises(ValueError, match='"calls"'):
        forward(ferry.recompute(Counting()), x, rt.saved_tensors)
    assert check(batch_norm.eval(), x, rt) > 0


def test_an_argument_changed_later_raises(x, rt):
    with rt.saved_tensors():
        a = x * 2
        loss = ferry.recompute(lambda a: a + 1)(a).sin().sum()
        a.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("change", [lambda m: m.eval(), lambda m: m.weight.detach().add_(1)])
def test_a_module_changed_before_backward_raises(device, x, rt, change):
    norm = ferry.recompute(Norm().to(device))
    loss = forward(norm, x, rt.saved_tensors)
    change(norm)
    with pytest.raises(RuntimeError, match="between forward and backward"):
        loss.backward()


def test_verification_catches_a_function_that_is_not_deterministic(x, rt):
    scales = iter([2, 3])
    loss = forward(ferry.recompute(lambda a: a * next(scales)), x, rt.saved_tensors)
    with pytest.raises(ferry.Error, match="recomput"):
        loss.backward()


@pytest.mark.parametrize(
    "change", ["state", "order", "argument", "result", "saved result", "parameter"]
)
def test_backward_raises_if_a_replay_differs(device, x, change):
    rt, state = runtime(device), {"scale": 2, "shift": 0}
    weight = torch.nn.Parameter(torch.ones(WIDTH, device=device))
    function = ferry.recompute(lambda a: (a * state["scale"] * weight).roll(state["shift"], 0))
    with rt.saved_tensors():
        a = x * 2
        b = function(a)
        if change == "result":
            b.data[0, 0] += 1
        loss = b.sin().sum() + x.cos().sin().sum()
        changed = {"argument": a, "saved result": b, "parameter": weight}.get(change)
        if changed is not None:
            changed.data.view(-1)[-1] += 1
        del a, b, changed
    state.update({"state": {"scale": 3}, "order": {"shift": 1}}.get(change, {}))
    with pytest.raises(ferry.Error, match="differs from the tensor that forward saved"):
        loss.backward()
    del loss
    assert check(function, x, rt) > 0


def test_an_operator_that_saves_before_it_writes_can_be_recomputed(device, x):
    assert check(ferry.recompute(torch.nn.RReLU()), x, runtime(device)) == 2 * BYTES


def test_attention_can_be_recomputed(device, x):
    @ferry.recompute
    def attention(a):
        heads = a.view(2, 4, -1, 64)[:, :, :50].to(torch.bfloat16)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).float()

    assert check(attention, x, runtime(device)) > 0


def test_an_interrupt_during_a_replay_reaches_the_caller(x, rt):
    calls = []

    @ferry.recompute
    def function(a):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return a.tanh()

    loss = forward(function, x, rt.saved_tensors)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    del loss
    assert check(function, x, rt) > 0


def test_what_cannot_be_called_is_refused():
    for thing in (torch.nn.LayerNorm, 3):
        with pytest.raises(TypeError, match="module or a function"):
            ferry.recompute(thing)
