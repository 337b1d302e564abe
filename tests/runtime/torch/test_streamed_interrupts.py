"""Exceptions and Ctrl-C while weights are streamed."""

import itertools
import sys

import helpers
import pytest
import torch
from torch import nn
from weight_fixtures import run, same_weights, twins

import ferry

NBYTES = (16 * 16 + 16) * 4


@pytest.fixture
def x(device):
    return torch.randn(4, 16, device=device)


def net():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))


def interrupted(call, moment):
    """Runs `call` with a KeyboardInterrupt before its line number `moment`, if it has so many."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    grad_mode = torch.is_grad_enabled()
    try:
        # PyTorch's own context managers may be cut short, and this one restores what they set.
        with torch._C._EnableTorchFunction():
            sys.settrace(trace)
            call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(grad_mode)
    return False


@pytest.mark.parametrize("by_block", [False, True])
def test_ctrl_c_at_any_line_leaves_the_weights_right(device, x, by_block):
    plain, model = twins(net(), device)
    streamer = ferry.Runtime(device=device).stream_weights(model, 2 * NBYTES + 1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    wanted = run(plain, x)

    def step():
        run(model, x)
        streamer.step(optimizer) if by_block else optimizer.step()

    step()
    for moment in itertools.count(0, 3):
        if not interrupted(step, moment):
            break
        state = model.state_dict()
        assert torch.equal(run(model, x), wanted), moment
        for name, value in plain.state_dict().items():
            assert torch.equal(state[name], value.cpu()), moment
        assert len(optimizer.param_groups[0]["params"]) == 6
    assert moment > 300
    assert all(param.is_cpu for param in model.parameters())


def test_a_close_that_ctrl_c_cuts_can_be_repeated(device, x):
    rt = ferry.Runtime(device=device)
    plain, model = twins(net(), device)
    wanted = run(plain, x)
    for moment in itertools.count(0, 7):
        streamer = rt.stream_weights(model, 2 * NBYTES + 1024)
        cut = interrupted(streamer.close, moment)
        assert same_weights(model, plain)
        streamer.close()
        if not cut:
            break
    with rt.stream_weights(model, 2 * NBYTES + 1024):
        assert torch.equal(run(model, x), wanted)


def test_a_state_dict_after_a_failed_backward_keeps_its_values(device, x):
    plain, model = twins(net(), device)
    ferry.Runtime(device=device).stream_weights(model, NBYTES + 512)

    def fail(grad):
        raise torch.OutOfMemoryError

    hook = model[1].weight.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        run(model, x)
    hook.remove()
    state, kept = model.state_dict(), model[1].weight.detach()
    assert torch.equal(run(model, x), run(plain, x))
    assert torch.equal(kept, plain[1].weight)
    for name, value in plain.state_dict().items():
        assert torch.equal(state[name], value.cpu())


@pytest.mark.no_sim("it starts a process")
def test_python_exits_while_a_failed_backward_holds_the_streamer(device):
    program = f"""
        import ferry, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
        ferry.Runtime(device="{device}").stream_weights(model, "3KiB")
        model[1].weight.register_hook(lambda grad: 1 / 0)
        loss = model(torch.ones(4, 16, device="{device}")).sum()
        try:
            loss.backward()
        except ZeroDivisionError:
            print("failed")
    """
    assert helpers.run(helpers.python_command(program)) == "failed\n"
