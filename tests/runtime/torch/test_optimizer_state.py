"""An optimizer whose state is offloaded gives the bits of a resident one."""

import copy
import gc
import io
import warnings

import pytest
import torch
from helpers import assert_same_bits, delay, deterministic
from mixed import interrupts
from torch import nn, optim

import ferry

OPTIMIZERS = {
    "adamw": lambda p: optim.AdamW(p, foreach=False),
    "adamw_foreach": lambda p: optim.AdamW(p, foreach=True, amsgrad=True),
    "adam_fused": lambda p: optim.Adam(p, fused=True),
    "sgd": lambda p: optim.SGD(p, 0.1),
    "sgd_momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda p: optim.RMSprop(p, 1e-3, momentum=0.5, centered=True),
    **{
        name: getattr(optim, name)
        for name in (
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "Rprop",
        )
    },
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(64, 64), nn.Tanh())))
        self.layers[2].weight = self.layers[0].weight
        self.rare = nn.Linear(64, 64)
        self.transposed = nn.Parameter(torch.randn(64, 64).t() / 8)

    def forward(self, x, rare):
        x = self.layers(x) @ self.transposed
        return (self.rare(x) if rare else x).square().mean()


class Job:
    def __init__(self, device, make=optim.AdamW, offload=False, budget=None):
        torch.manual_seed(0)
        self.device, self.model = device, Model().to(device)
        weights = list(self.model.parameters())
        self.optimizer = make([{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.003}])
        self.x, self.steps = torch.randn(8, 64).to(device), 0
        if offload:
            self.offload(budget)

    def offload(self, budget=None):
        self.rt = ferry.Runtime(device=self.device)
        self.handle = self.rt.offload_optimizer(self.optimizer, budget)

    def backward(self):
        self.steps += 1
        self.optimizer.zero_grad()
        loss = self.model(self.x * self.steps, rare=self.steps % 3 == 2)
        loss.backward()
        return loss.detach()

    def train(self, steps=4):
        with deterministic():
            for _ in range(steps):
                self.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5, foreach=False)
                delay(self.device, 1)
                self.optimizer.step()
        return self

    def tensors(self):
        state = self.optimizer.state_dict()["state"]
        values = [value for _, entry in sorted(state.items()) for value in entry.values()]
        return [*self.model.parameters(), *values]


def both(device, program, make=optim.AdamW, budget=None):
    """Runs `program` on a resident and an offloaded job. They must agree on its result too."""
    results = []
    for offload in (False, True):
        job = Job(device, make, offload, budget)
        results.append([*(program(job) or ()), *job.tensors()])
    assert_same_bits(*reversed(results))
    return job


@pytest.mark.parametrize("budget", [None, 0, "1GiB"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gives_the_same_bits(device, name, budget):
    if device.type == "sim" and name in ("adam_fused", "Adafactor"):
        pytest.skip("sim lacks its kernels")
    job = both(device, lambda job: job.train(6) and None, OPTIMIZERS[name], budget)
    has_state = name not in ("sgd", "Adafactor")
    assert (job.rt.stats()["transfer"]["download"]["bulk_bytes"] > 0) == has_state


@pytest.mark.streams("needs an allocator that counts")
def test_the_state_is_never_all_on_the_device(device):
    memory, weights = torch.get_device_module(device), 32
    params = [nn.Parameter(torch.ones(256, 256).to(device)) for _ in range(weights)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer, state_bytes = optim.AdamW(params, foreach=False), 2 * weights * params[0].nbytes
    gc.collect()
    memory.reset_peak_memory_stats()
    base = memory.memory_allocated()
    handle = ferry.Runtime(device=device).offload_optimizer(optimizer, state_bytes // 8)
    optimizer.step()
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert handle.device_bytes == state_bytes // 8
    assert memory.max_memory_allocated() - base < state_bytes // 4


@pytest.mark.parametrize("saved_offloaded", [False, True])
@pytest.mark.parametrize("loaded_offloaded", [False, True])
def test_checkpoints_are_interchangeable(device, saved_offloaded, loaded_offloaded):
    first, file = Job(device, offload=saved_offloaded).train(2), io.BytesIO()
    torch.save((first.model.state_dict(), first.optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, map_location="cpu")
    second = Job(device, offload=loaded_offloaded).train(1)
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    second.steps = 2
    assert_same_bits(second.train(3).tensors(), Job(device).train(5).tensors())


def hold_tensor(job):
    mean, seen = job.train(1).optimizer.state[job.model.transposed]["exp_avg"], []
    for _ in range(3):
        job.train(1)
        seen.append(mean.clone())
        mean.data.mul_(0.5)
    return seen


def hold_entry(job):
    entry, seen = job.train(1).optimizer.state[job.model.transposed], []
    for _ in range(3):
        job.train(1)
        seen.append(entry["exp_avg"].clone())
        entry["exp_avg_sq"] = entry["exp_avg_sq"] * 2
    return seen


def scale_all(job):
    for entry in job.train(2).optimizer.state.values():
        entry["exp_avg"].mul_(0.25)
    job.train(2)


def assign_data(job):
    mean = job.train(2).optimizer.state[job.model.transposed]["exp_avg"]
    mean.data = mean * 2
    job.train(2)


def move_to_device(job):
    for param, entry in job.train(2).optimizer.state.items():
        job.optimizer.state[param] = entry | {"exp_avg": entry["exp_avg"].to(job.device)}
    job.train(2)


def reset(job):
    job.train(2).optimizer.state.pop(job.model.transposed)
    job.train(2).optimizer.state.clear()
    job.train(2).optimizer.state = type(optim.SGD([job.x]).state)(dict)
    job.train(2)


def set_aside(job):
    saved = job.train(2).optimizer.state
    job.optimizer.state = type(optim.SGD([job.x]).state)(dict)
    job.train(1).optimizer.state = saved
    job.train(2)


def go_on_with_a_copy(job):
    job.train(2)
    job.model, job.optimizer = copy.deepcopy((job.model, job.optimizer))
    job.train(2)


def add_group(job):
    extra = nn.Parameter(torch.ones(32, 32).to(job.device))
    job.train(2).optimizer.add_param_group({"params": [extra]})
    for _ in range(3):
        job.backward()
        extra.grad = extra.detach().sin()
        job.optimizer.step()
    return [extra]


def with_closure_and_hooks(job):
    calls = []
    job.optimizer.register_step_pre_hook(lambda *_: calls.append(torch.tensor(1)))
    job.optimizer.register_step_post_hook(lambda *_: calls.append(torch.tensor(2)))
    return [*(job.optimizer.step(job.backward) for _ in range(3)), *calls]


@pytest.mark.parametrize(
    "program",
    [
        hold_tensor,
        hold_entry,
        scale_all,
        assign_data,
        move_to_device,
        reset,
        set_aside,
        go_on_with_a_copy,
        add_group,
        with_closure_and_hooks,
    ],
)
def test_a_program_sees_and_changes_the_state_as_usual(device, program):
    both(device, program)


@pytest.mark.sim
def test_a_steady_step_never_waits_for_the_device(device):
    job = Job(device, lambda p: optim.AdamW(p, foreach=False), offload=True).train(3)
    job.optimizer.state_dict()
    job.train(1)
    before = job.rt.stats()["transfer"]["upload"]["bulk_bytes"]
    job.backward()
    job.optimizer.step()
    everything = sum(t.nbytes for t in job.tensors() if t.is_cpu and t.dim() == 2)
    # Had the state been shown, the window's share would have been uploaded too.
    assert job.rt.stats()["transfer"]["upload"]["bulk_bytes"] - before < 0.8 * everything


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_work_before_during_and_after(device, scheduler_first):
    def run(offload):
        job = Job(device).train(1)
        if offload and not scheduler_first:
            job.offload()
        scheduler = optim.lr_scheduler.OneCycleLR(job.optimizer, 0.01, total_steps=8)
        if offload and scheduler_first:
            job.offload()
        for step in range(6):
            if offload and step == 4:
                job.handle.close()
            job.train(1)
            scheduler.step()
        return job.tensors()

    with warnings.catch_warnings(action="error"):
        assert_same_bits(run(offload=True), run(offload=False))


@pytest.mark.no_sim("GradScaler has no kernels there")
@pytest.mark.parametrize("name", ["adamw", "adam_fused"])
def test_a_gradient_scaler_skips_steps_as_usual(device, name):
    def program(job):
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10)
        for step in range(5):
            job.optimizer.zero_grad()
            scaler.scale(
                job.model(job.x, True) * (float("inf") if step in (0, 2) else 1)
            ).backward()
            scaler.step(job.optimizer)
            scaler.update()

    both(device, program, OPTIMIZERS[name])


def test_a_step_that_is_cut_short_is_whole_untouched_or_reported(device):
    job = Job(device, offload=True).train(1)
    weights = copy.deepcopy(job.model.state_dict())
    state = copy.deepcopy(job.optimizer.state_dict())
    job.backward()
    before = [tensor.clone() for tensor in job.tensors()]
    moments, _ = interrupts.run(job.optimizer.step)
    after, reported = [tensor.clone() for tensor in job.tensors()], 0
    for moment in range(0, moments, moments // 40):
        job.model.load_state_dict(weights)
        job.optimizer.load_state_dict(copy.deepcopy(state))
        interrupts.run(job.optimizer.step, moment)
        try:
            now = job.tensors()
        except ferry.Error:
            reported += 1
            with pytest.raises(ferry.Error, match="cut short"):
                job.optimizer.step()
        else:
            assert_same_bits(now, before if len(now) == len(before) else after)
    assert reported > 10


def test_a_load_that_is_cut_short_is_whole_untouched_or_reported(device):
    job = Job(device, offload=True).train(2)
    state = copy.deepcopy(job.optimizer.state_dict())
    expected, reported = [tensor.clone() for tensor in job.tensors()], 0

    def load():
        job.optimizer.load_state_dict(state)

    moments, _ = interrupts.run(load)
    for moment in range(0, moments, moments // 150):
        load()
        interrupts.run(load, moment)
        try:
            assert_same_bits(job.tensors(), expected)
        except ferry.Error:
            reported += 1
            with pytest.raises(ferry.Error, match="cut short"):
                job.optimizer.step()
    assert reported > 10


def test_what_cannot_be_offloaded_is_refused_by_name(device):
    class Normalized(optim.SGD):
        def step(self):
            return super().step()

    rt, job = ferry.Runtime({"pinned_pool": {"limit": "64KiB"}}, device), Job(device)
    weights = list(job.model.parameters())
    for optimizer in (optim.LBFGS(weights), Normalized(weights)):
        with pytest.raises(ferry.InvalidArgumentError, match=type(optimizer).__name__):
            rt.offload_optimizer(optimizer)
    with pytest.raises(ferry.OutOfMemoryError, match=r"needs 2\d\d.* KiB of pinned memory"):
        rt.offload_optimizer(job.optimizer)
    with pytest.raises(ferry.InvalidArgumentError, match="is on meta"):
        rt.offload_optimizer(optim.AdamW(nn.Linear(2, 2, device="meta").parameters()))
    with pytest.raises(ferry.InvalidArgumentError, match="shares memory"):
        rt.offload_optimizer(optim.AdamW([weights[0], nn.Parameter(weights[0].data)]))
    job.offload()
    with pytest.raises(ferry.InvalidArgumentError, match="already"):
        job.offload()
    assert_same_bits(job.train().tensors(), Job(device).train().tensors())
