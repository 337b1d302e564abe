"""Changes to a model while its weights are streamed. The oracle is a resident twin."""

import contextlib
import copy
import ctypes
import io

import pytest
import torch
from helpers import delay
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from weight_fixtures import Block, run, same_gradients, same_weights, scaled_linear, stack, twins

import ferry


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, 64, device=device)


def load(model, device):
    model.load_state_dict({name: value.cpu() / 2 for name, value in model.state_dict().items()})


def in_place(model, device):
    for param in model.parameters():
        param.mul_(0.5)


def all_at_once(model, device):
    torch._foreach_mul_(list(model.parameters()), 0.5)


def through_data(model, device):
    for param in model.parameters():
        param.data.mul_(0.5)


def through_a_view(model, device):
    for param in model.parameters():
        param.data[1:3] = 0.25


def through_the_state_dict(model, device):
    for value in model.state_dict().values():
        value.neg_()


def from_the_device(model, device):
    for param in model.parameters():
        param.data += torch.full(param.shape, 0.125, device=device)


def by_a_delayed_copy(model, device):
    for param in model.parameters():
        param.copy_(torch.full(param.shape, 0.125, device=device), non_blocking=True)


def by_new_data(model, device):
    for param in model.parameters():
        param.data = param.data * 0.5


def by_one_vector(model, device):
    vector = torch.cat([param.detach().flatten() for param in model.parameters()])
    nn.utils.vector_to_parameters(vector * 0.5, model.parameters())


@pytest.mark.parametrize("slots", [2, 4])
@pytest.mark.parametrize(
    "change",
    [
        *(load, in_place, all_at_once, through_data, through_a_view, through_the_state_dict),
        *(from_the_device, by_a_delayed_copy, by_new_data, by_one_vector),
    ],
)
def test_a_change_reaches_the_passes_after_it_and_none_before(rt, device, x, change, slots):
    plain, model = twins(stack(4), device)
    rt.stream_weights(model, slots * Block.NBYTES)
    results = []
    for each in (plain, model):
        run(each, x)
        delay(device)
        before = run(each, x)
        with torch.no_grad():
            change(each, device)
        results.append(torch.stack([before, run(each, x)]))
    assert torch.equal(*results)
    assert not torch.equal(*results[0])
    assert same_weights(model, plain)
    assert same_gradients(model, plain)
    assert all(param.is_cpu for param in model.parameters())


def test_new_data_goes_on_streaming(rt, device, x):
    model = stack(4)
    rt.stream_weights(model, Block.NBYTES)
    home = model[1].up.weight.data_ptr()
    model[1].up.weight.data = torch.ones(64, 64, device=device)
    run(model, x)
    assert model[1].up.weight.data_ptr() == home
    assert model[1].up.weight.detach().numpy().min() == 1


def test_swapping_data_with_an_average_and_back(rt, device, x):
    plain, model = twins(stack(4), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    results = []
    for each in (plain, model):
        averages = [param.detach() / 2 for param in each.parameters()]
        for _ in range(4):
            for param, average in zip(each.parameters(), averages, strict=True):
                param.data, average.data = average.data, param.data
            results.append(run(each, x))
            for average in averages:
                average.mul_(0.5)
    assert torch.equal(torch.stack(results[:4]), torch.stack(results[4:]))
    assert same_weights(model, plain)


@pytest.mark.streams
def test_a_delayed_copy_of_a_weight_has_the_value_of_its_time(rt, device):
    model = stack(2)
    rt.stream_weights(model, Block.NBYTES)
    weight = model[0].up.weight.detach()
    wanted = weight.clone()
    delay(device)
    copied = weight.to(device, non_blocking=True)
    weight.zero_()
    assert torch.equal(copied.cpu(), wanted)


def test_forward_writes_a_weight_through_data(rt, device, x):
    class Clipping(Block):
        def forward(self, x):
            self.up.weight.data.mul_(0.5)
            return super().forward(x)

    plain, model = twins(nn.Sequential(*(Clipping() for _ in range(3))), device)
    rt.stream_weights(model, Block.NBYTES)
    for _ in range(2):
        assert torch.equal(run(model, x), run(plain, x))
    assert same_weights(model, plain)


def test_reload_follows_a_write_that_pytorch_cannot_see(rt, device, x):
    plain, model = twins(stack(2), device)
    streamer = rt.stream_weights(model, 2 * Block.NBYTES)
    run(model, x).cpu()
    streamer.reload()
    ctypes.memset(model[0].up.bias.data_ptr(), 0, model[0].up.bias.nbytes)
    streamer.reload()
    plain[0].up.bias.data.zero_()
    assert torch.equal(run(model, x), run(plain, x))


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 1e-4, momentum=0.9, weight_decay=0.1),
    "adamw": torch.optim.AdamW,
    "foreach": lambda params: torch.optim.AdamW(params, foreach=True),
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "nadam": torch.optim.NAdam,
    "adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_and_resumes(rt, device, x, name, by_block):
    if name == "fused" and device.type == "sim":
        pytest.skip("sim has no fused optimizers")
    plain, model = twins(stack(4), device)
    streamer = rt.stream_weights(model, 2 * Block.NBYTES)
    for each in (plain, model):
        optimizer = OPTIMIZERS[name](each.parameters())
        for step in range(4):
            if step == 2:
                saved = copy.deepcopy(optimizer.state_dict())
                optimizer = OPTIMIZERS[name](each.parameters())
                optimizer.load_state_dict(saved)
            delay(device, 2)
            run(each, x)
            streamer.step(optimizer) if by_block and each is model else optimizer.step()
            optimizer.zero_grad()
    assert all(param.is_cpu for param in model.parameters())
    assert same_weights(model, plain)


def test_a_step_with_a_closure(rt, device, x):
    plain, model = twins(stack(3), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda each=each: run(each, x))
    assert same_weights(model, plain)


def test_a_step_by_block_shows_the_optimizer_each_parameter_once(rt, device, x, monkeypatch):
    model = stack(6)
    streamer = rt.stream_weights(model, Block.NBYTES)
    optimizer = torch.optim.SGD([{"params": block.parameters()} for block in model], 1e-4)
    groups, seen = list(optimizer.param_groups), []
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    monkeypatch.setattr(
        optimizer,
        "_optimizer_step_code",
        lambda: seen.append([len(group["params"]) for group in optimizer.param_groups]),
    )
    run(model, x)
    streamer.step(optimizer)
    assert seen == [[6]] * 6 + [[0] * 6]
    assert [id(group) for group in optimizer.param_groups] == [id(group) for group in groups]
    assert all(len(group["params"]) == 6 for group in groups)


def clip(optimizer, *arguments):
    nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.01)


class ClippingSGD(torch.optim.SGD):
    def step(self):
        clip(self)
        super().step()


@pytest.mark.parametrize("kind", ["subclass", "patch", "hook", "global hook"])
def test_an_optimizer_that_needs_every_gradient_is_not_split(rt, device, x, kind):
    plain, model = twins(stack(3), device)
    streamer = rt.stream_weights(model, Block.NBYTES)
    for each in (plain, model):
        optimizer = (ClippingSGD if kind == "subclass" else torch.optim.SGD)(each.parameters(), 0.1)
        run(each, x)
        with contextlib.ExitStack() as hooks:
            if kind == "patch":
                optimizer.step = lambda o=optimizer: (clip(o), torch.optim.SGD.step(o))
            elif kind == "hook":
                optimizer.register_step_pre_hook(clip)
            elif kind == "global hook":
                hooks.enter_context(register_optimizer_step_pre_hook(clip))
            streamer.step(optimizer) if each is model else optimizer.step()
    assert same_weights(model, plain)


def test_moving_the_model_to_its_device_changes_nothing(rt, device, x):
    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.Sequential(Block(), scaled_linear(64, device)), Block())

    plain, model = build(), build()
    for part in (plain[0][0], plain[1]):
        part.to(device)
    rt.stream_weights(model, "40KB")
    homes = [block.up.weight.data_ptr() for block in (model[0][0], model[1])]
    if device.type != "cpu":
        model.to(device)
    rt.move(model, "device")
    assert [block.up.weight.data_ptr() for block in (model[0][0], model[1])] == homes
    assert torch.equal(run(model, x), run(plain, x))
    with pytest.raises(ferry.InvalidArgumentError, match="close their streamer"):
        rt.move(model, "pageable")


@pytest.mark.no_sim("the Trainer does not know sim")
def test_the_trainer_of_transformers(rt, device, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        attn_implementation="eager",
    )
    plain, model = twins(transformers.LlamaForCausalLM(config), device)
    rt.stream_weights(model.model.layers, "350KB", model=model)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 8))]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, report_to=[], use_cpu=device.type == "cpu", save_strategy="no"
    )
    for each in (plain, model):
        transformers.Trainer(each, arguments, train_dataset=data).train()
    assert rt.stats()["residency"]["prefetch_hits"] > 0
    assert same_weights(model, plain)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"ferry" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_an_ordinary_model(rt, device, x, duplicate):
    plain, model = twins(stack(3), device)
    with rt.stream_weights(model, Block.NBYTES):
        model(x)
        twin = duplicate(model).to(device)
        with torch.no_grad():
            model[0].up.weight.zero_()
    assert not any(block._forward_hooks or block._forward_pre_hooks for block in twin)
    assert torch.equal(run(twin, x), run(plain, x))
    twin.zero_grad()
    with rt.stream_weights(twin, Block.NBYTES):
        assert torch.equal(run(twin, x), run(plain, x))


def test_a_copy_of_a_block_that_copies_itself(rt, device, x):
    layers = [nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)) for _ in range(3)]
    plain, model = twins(nn.Sequential(*layers), device)
    with rt.stream_weights(model, "20KB"):
        twin = copy.deepcopy(model).to(device)
    assert all(param.device == device for param in twin.parameters())
    with rt.stream_weights(twin, "20KB"):
        assert torch.equal(run(twin, x), run(plain, x))


def test_a_weight_that_forward_converts_stays_on_the_device(rt, device, x):
    class Router(Block):
        def forward(self, x):
            return super().forward(x) + self.gate.double()(x.double()).float()

    blocks = [Router() for _ in range(3)]
    for block in blocks:
        block.gate = nn.Linear(64, 1)
    plain, model = twins(nn.Sequential(*blocks), device)
    rt.stream_weights(model, "35KB")
    for each in (plain, model):
        optimizer = torch.optim.SGD(each.parameters(), 1e-5)
        for _ in range(3):
            run(each, x)
            optimizer.step()
    assert model[0].gate.weight.dtype == torch.float64
    assert same_weights(model, plain)


def test_an_added_or_replaced_parameter_must_be_on_the_device(rt, device, x):
    plain, model = twins(stack(3), device)
    rt.stream_weights(model, Block.NBYTES)
    extra = nn.Linear(64, 64)
    for each in (plain, model):
        each[1].up = nn.Sequential(each[1].up, copy.deepcopy(extra))
        each[2].down.bias = nn.Parameter(torch.ones(64, device=device))
    plain.to(device)
    if device.type != "cpu":
        with pytest.raises(ferry.Error, match=r'"1\.up\.1\.weight" has been added.*move it'):
            model(x)
        model.to(device)
    assert torch.equal(run(model, x), run(plain, x))
    assert same_gradients(model, plain)


def test_views_of_weights_outlive_their_streamer(rt, device, x):
    model = stack(3)
    wanted = model[0].up.weight.detach().clone()
    with rt.stream_weights(model, Block.NBYTES) as streamer:
        with streamer.resident(model[0]):
            view = model[0].up.weight.detach()
        state = model.state_dict()
        model(x)
        assert torch.equal(rt.to_host(view).wait(), wanted)
    assert torch.equal(view.cpu(), wanted)
    other = stack(3)
    other.load_state_dict(state, assign=True)
    with rt.stream_weights(other, Block.NBYTES):
        assert same_weights(other, model)
