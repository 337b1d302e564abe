"""Writes to streamed weights through NumPy and storages. The oracle is a resident twin."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import delay
from weight_fixtures import Block, run, same_weights, stack, twins

import ferry


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, 64, device=device)


def on_storage(weight):
    empty = torch.empty(0, device=weight.device)
    return empty.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape)


def through_numpy(weight):
    array = weight.detach().numpy()
    return lambda value: array.fill(value)


def through_a_tensor_from_numpy(weight):
    tensor = torch.from_numpy(weight.data[:].numpy())
    return lambda value: tensor.numpy().fill(value)


def through_a_tensor_on_the_storage(weight):
    return on_storage(weight).fill_


def through_the_storage(weight):
    storage = weight.untyped_storage()
    return lambda value: storage.copy_(torch.full(weight.shape, value).untyped_storage())


def through_an_operator(weight):
    return weight.data.fill_


WRITERS = [
    through_numpy,
    through_a_tensor_from_numpy,
    through_a_tensor_on_the_storage,
    through_the_storage,
]


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_reaches_the_passes_after_it_and_none_before(rt, device, x, writer, kept, slots):
    plain, model = twins(stack(3), device)
    rt.stream_weights(model, slots * Block.NBYTES)
    results = []
    for each, make in ((plain, through_an_operator), (model, writer)):
        weights = [block.up.bias for block in each]
        writes = list(map(make, weights)) if kept else None
        for value in (0.25, 0.5, 0.75):
            delay(device, 2)
            results.append(run(each, x))
            for write in writes or map(make, weights):
                write(value)
            del write
        results.append(run(each, x))
    assert torch.equal(torch.stack(results[:4]), torch.stack(results[4:]))
    assert same_weights(model, plain)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_in_the_middle_of_its_block_is_ordered_with_operators(rt, device, x, writer):
    plain, model = twins(stack(2), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    results = []
    for each, make in ((plain, through_an_operator), (model, writer)):
        block = each[0]
        write = make(block.up.bias)

        def edit(module, args, output, block=block, write=write):
            before = block.up(output)
            write(0.5)
            between = block.up(output)
            block.up.bias.data.add_(1)
            after = block.up(output)
            write(0.25)
            return before + between * after

        block.norm.register_forward_hook(edit)
        with torch.no_grad():
            delay(device, 2)
            results.append(torch.stack([each(x), each(x)]))
    assert torch.equal(*results)
    assert same_weights(model, plain)


def test_a_tensor_built_on_the_storage_in_forward_writes_the_weight(rt, device, x):
    def halve(module, args):
        on_storage(module.weight).mul_(0.5)

    plain, model = twins(stack(3), device)
    rt.stream_weights(model, Block.NBYTES)
    for block in (*plain, *model):
        block.up.register_forward_pre_hook(halve)
    for _ in range(2):
        assert torch.equal(run(model, x), run(plain, x))
    assert same_weights(model, plain)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_resident_scope_does_not_undo_a_write(rt, device, x, writer):
    plain, model = twins(stack(2), device)
    streamer = rt.stream_weights(model, Block.NBYTES)
    write = writer(model[0].up.bias)
    with streamer.resident(model[0]):
        write(0.5)
    plain[0].up.bias.data.fill_(0.5)
    assert same_weights(model, plain)
    assert torch.equal(run(model, x), run(plain, x))


def test_a_write_does_not_reach_an_earlier_use_outside_the_block(rt, device):
    model = stack(2)
    rt.stream_weights(model, Block.NBYTES)
    bias, zeros = model[0].up.bias.detach(), torch.zeros(64, device=device)
    array, results = bias.numpy(), []
    for value, use in enumerate(
        [zeros.add, lambda b: b.to(device, non_blocking=True, copy=True)] * 2
    ):
        array.fill(value)
        delay(device, 2)
        results.append(use(bias))
    array.fill(-1)
    assert [result.unique().item() for result in results] == [0, 1, 2, 3]


@pytest.mark.parametrize("by_block", [False, True])
def test_an_array_follows_an_optimizer_and_may_clip_its_result(rt, device, x, by_block):
    plain, model = twins(stack(3), device)
    streamer = rt.stream_weights(model, 2 * Block.NBYTES)
    array = model[0].up.weight.detach().numpy()
    for each in (plain, model):
        optimizer = torch.optim.SGD(each.parameters(), 1e-4)
        for _ in range(3):
            run(each, x)
            streamer.step(optimizer) if by_block and each is model else optimizer.step()
            if each is model:
                array.clip(-0.0625, 0.0625, out=array)
            else:
                each[0].up.weight.data.clamp_(-0.0625, 0.0625)
    assert same_weights(model, plain)


def test_a_write_reaches_another_block_that_shares_the_memory(rt, device, x):
    plain, model = twins(stack(2), device)
    model[1].up.bias.data = model[0].up.bias.data
    rt.stream_weights(model, 3 * Block.NBYTES)
    write = through_numpy(model[0].up.bias)
    for value in (0.25, 0.5):
        write(value)
        plain[1].up.bias.data.fill_(value)
        assert torch.equal(run(model[1], x), run(plain[1], x))


def test_reading_costs_no_fetches_once_the_arrays_are_gone(rt, x):
    model = stack(2)
    rt.stream_weights(model, 2 * Block.NBYTES)
    arrays = [param.detach().numpy() for param in model.parameters()]
    run(model, x)
    del arrays
    run(model, x)
    fetched = rt.stats()["residency"]["fetched_bytes"]
    state = model.state_dict()
    torch.save(copy.deepcopy(state), io.BytesIO())
    torch.save(state, io.BytesIO())
    run(model, x)
    assert rt.stats()["residency"]["fetched_bytes"] == fetched


def test_another_thread_may_make_an_array_during_a_pass(rt, device, x):
    plain, model = twins(stack(2), device)
    rt.stream_weights(model, Block.NBYTES)
    state, seen = model.state_dict(), []

    def save():
        return torch.tensor(state["0.up.bias"].numpy())

    with ThreadPoolExecutor(1) as pool:
        model[0].up.register_forward_hook(lambda *_: seen.append(pool.submit(save).result()))
        assert torch.equal(run(model, x), run(plain, x))
    assert torch.equal(seen[0], plain[0].up.bias.cpu())


def through_a_base(weight):
    base = weight.detach().repeat(2)
    base = base.pin_memory() if weight.is_pinned() else base
    weight.data = base[: len(weight)]
    return base.fill_


@pytest.mark.filterwarnings("error:.*shares its memory")
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("alias", [*WRITERS, through_an_operator, through_a_base])
def test_an_alias_from_before_streaming_is_named(rt, device, x, alias, pinned):
    pinned &= device.type != "cpu"
    if "numpy" in alias.__name__ and device.type != "cpu" and not pinned:
        pytest.skip("NumPy shows only CPU tensors")
    plain, model = twins(stack(2), device)
    if pinned:
        rt.pin(model)
    else:
        model.to(device)
    held = alias(model[1].up.bias)
    with pytest.raises(UserWarning, match=r'"1\.up\.bias".*Drop or clone'):
        rt.stream_weights(model, Block.NBYTES)
    del held
    rt.stream_weights(model, Block.NBYTES)
    assert torch.equal(run(model, x), run(plain, x))
