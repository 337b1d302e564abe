"""A CPU tensor that Ferry gives or takes behaves like one that PyTorch has pinned."""

import os

import pytest
import torch
from helpers import delay, new_stream, on_stream, synchronize
from torch import nn

import ferry

pytestmark = pytest.mark.streams

SHAPE = (256, 256)


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def holding(tensor):
    module = nn.Module()
    module.register_buffer("weight", tensor)
    return module


def read_back(rt, value):
    return rt.to_host(torch.full(SHAPE, value, device=rt.device)).wait()


def pinned(rt, value):
    module = holding(torch.full(SHAPE, value))
    rt.pin(module)
    return module.weight


def moved(rt, value):
    module = holding(torch.full(SHAPE, value, device=rt.device))
    rt.move(module, "pinned")
    return module.weight


def streamed(rt, value):
    module = nn.Linear(*SHAPE, bias=False, device=rt.device)
    nn.init.constant_(module.weight, value)
    with rt.stream_weights([module], "1MiB"):
        return module.state_dict()["weight"]


SOURCES = [read_back, pinned, moved, streamed]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("make", SOURCES)
def test_a_forked_child_can_read_it(rt, make):
    tensor = make(rt, 3.0)
    array = tensor.numpy()
    child = os.fork()
    if child == 0:
        del tensor
        os._exit(int(array.max()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.parametrize("make", SOURCES)
def test_its_memory_is_not_reused_under_a_copy(rt, device, make):
    tensor = make(rt, 1.0)
    with on_stream(device, new_stream(device)):
        delay(device)
        copied = tensor.to(device, non_blocking=True)
    del tensor
    others = [pinned(rt, 2.0) for _ in range(3)]
    synchronize(device)
    assert copied.unique().tolist() == [1.0]
    assert all(other.is_pinned() for other in others)


def to_host(rt, tensor):
    return rt.to_host({"value": tensor}).wait()["value"]


def to_device(rt, tensor):
    module = holding(tensor)
    rt.move(module, "device", non_blocking=True)
    return module.weight


def to_pageable(rt, tensor):
    module = holding(tensor)
    rt.move(module, "pageable")
    return module.weight


def through_a_slot(rt, tensor):
    module = nn.Linear(*SHAPE, bias=False)
    module.weight = nn.Parameter(tensor)
    with rt.stream_weights([module], "1MiB"), torch.no_grad():
        return module(torch.eye(SHAPE[0], device=rt.device))


@pytest.mark.parametrize("take", [to_host, to_device, to_pageable, through_a_slot])
@pytest.mark.parametrize("pinned_by", ["ferry", "pytorch"])
def test_ferry_waits_for_a_copy_that_still_fills_it(rt, device, take, pinned_by):
    tensor = pinned(rt, 0.0) if pinned_by == "ferry" else torch.zeros(SHAPE).pin_memory()
    with on_stream(device, new_stream(device)):
        source = torch.full(SHAPE, 5.0, device=device)
        delay(device)
        tensor.copy_(source, non_blocking=True)
    assert take(rt, tensor).unique().tolist() == [5.0]


def test_ferry_waits_for_its_own_move_too(rt, device):
    module = holding(torch.full(SHAPE, 5.0, device=device))
    delay(device)
    rt.move(module, "pinned", non_blocking=True)
    assert to_host(rt, module.weight).unique().tolist() == [5.0]
