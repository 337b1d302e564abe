"""ferry.attach changes nothing about a model but the memory that its steps take."""

import contextlib
import copy
import gc
import io
import json
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from helpers import (
    ZERO_BUDGET,
    assert_same_bits,
    await_plan,
    deterministic,
    recomputed_names,
    saved_stats,
    synchronize,
)
from mixed import interrupts
from torch import nn
from torch.utils.checkpoint import checkpoint

import ferry


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.act = nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()

    def forward(self, x):
        return x + self.act(self.linear(self.norm(x)))


class Model(nn.Module):
    checkpoints = False

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x


def build(device):
    torch.manual_seed(0)
    return Model().to(device)


def train(model, steps=3):
    device = next(model.parameters()).device
    torch.manual_seed(1)
    model.zero_grad()
    with deterministic():
        for _ in range(steps):
            model(torch.randn(512, 128).to(device)).square().mean().backward()
    return [p.grad.clone() for p in model.parameters()]


def tight():
    config = copy.deepcopy(ZERO_BUDGET["config"]) | {"pinned_pool": {"limit": "3MiB"}}
    return {"memory_limit": None, "config": config}


def test_the_loop_is_unchanged_and_operations_are_named_by_module(device, tmp_path):
    model = build(device)
    handle = ferry.attach(model, **tight())
    assert_same_bits(train(model, 6), train(build(device), 6))
    assert "layers.*.norm: native_layer_norm" in recomputed_names(handle.runtime)

    handle.runtime.write_profile(tmp_path / "profile.pb")
    (tmp_path / "stats.json").write_text(json.dumps(handle.runtime.stats()))
    for command in (["plan", tmp_path / "profile.pb"], ["report", tmp_path / "stats.json"]):
        ferryctl = [sys.executable, "-c", "import _ferryctl; _ferryctl.main()", *command]
        shown = subprocess.check_output(ferryctl, text=True)
        assert "layers.*.norm: native_layer_norm" in shown


def test_closing_removes_every_hook_and_backward_still_works(device):
    model = build(device)
    with ferry.attach(model, **ZERO_BUDGET) as handle:
        loss = model(torch.ones(512, 128).to(device)).sum()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    loss.backward()
    saves = saved_stats(handle.runtime)["saves"]
    train(model)
    assert saved_stats(handle.runtime)["saves"] == saves
    with pytest.raises(ferry.Error, match="closed"), handle.step():
        pass


def test_attaching_again_replaces_the_attachment(device):
    model = build(device)
    first, second = ferry.attach(model), ferry.attach(model)
    train(model, 1)
    assert saved_stats(first.runtime)["saves"] == 0 < saved_stats(second.runtime)["saves"]


def test_a_dropped_model_is_freed_with_its_attachment(device):
    model = build(device)
    ferry.attach(model, **ZERO_BUDGET)
    train(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_copies_and_pickles_are_ordinary_models(device):
    model = build(device)
    rt = ferry.attach(model, **ZERO_BUDGET).runtime
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_same_bits(train(twin), train(build(device)))
    assert saved_stats(rt)["saves"] == 0


@pytest.mark.streams
def test_the_model_may_move_to_its_device_afterwards(device):
    model = build("cpu")
    handle = ferry.attach(model, **ZERO_BUDGET)
    assert_same_bits(train(model.to(device)), train(build(device)))
    assert handle.runtime.device == device
    assert saved_stats(handle.runtime)["saves"] > 0


def test_evaluation_and_functional_transforms_run_as_before(device):
    model, x = build(device), torch.randn(4, 128).to(device)
    expected = torch.func.grad(lambda x: model(x).sum())(x)
    rt = ferry.attach(model, **ZERO_BUDGET).runtime
    with torch.no_grad():
        model(x)
    assert_same_bits([torch.func.grad(lambda x: model(x).sum())(x)], [expected])
    assert saved_stats(rt)["saves"] == 0


@pytest.mark.parametrize("exception", [ValueError, KeyboardInterrupt])
def test_training_goes_on_after_an_exception_in_forward(device, exception):
    def fail(*_):
        raise exception

    model = build(device)
    rt = ferry.attach(model, **ZERO_BUDGET).runtime
    with model.layers[2].register_forward_hook(fail), pytest.raises(exception):
        train(model)
    assert_same_bits(train(model), train(build(device)))
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    gc.collect()
    assert saved_stats(rt)["live_bytes"] == 0


@pytest.mark.parametrize("attached", [False, True])
def test_ctrl_c_at_any_moment_leaves_no_hooks_behind(device, attached):
    model, x = nn.Linear(8, 8).to(device), torch.ones(8, 8).to(device)
    handle = ferry.attach(model if attached else nn.Linear(1, 1).to(device), **ZERO_BUDGET)

    def forward():
        with contextlib.nullcontext() if attached else handle.runtime.saved_tensors():
            model(x)

    for moment in range(interrupts.run(forward)[0]):
        interrupts.run(forward, moment)
        before = saved_stats(handle.runtime)["saves"]
        forward()
        assert saved_stats(handle.runtime)["saves"] > before
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_step_covers_a_loss_outside_the_model(device):
    model = build(device)
    handle = ferry.attach(model, **ZERO_BUDGET)
    x = torch.randn(512, 128).to(device)
    model(x).sin().sum().backward()
    inside = saved_stats(handle.runtime)["saves"]
    with handle.step(), handle.step():
        model(x).sin().sum().backward()
    assert saved_stats(handle.runtime)["saves"] == 2 * inside + 1


def test_a_model_that_checkpoints_is_told_what_it_would_gain(device):
    model = build(device)
    model.checkpoints = True
    rt = ferry.attach(model).runtime
    train(model, 2)
    await_plan(rt)
    with pytest.warns(UserWarning, match=r"gradient checkpointing.*gain up to .* ms of each") as w:
        actual = train(model, 6)
    assert len(w) == 1
    assert_same_bits(actual, train(build(device), 6))


@pytest.mark.parametrize("marked", [False, True])
def test_a_model_that_does_not_checkpoint_gets_no_warning(device, marked):
    model = build(device)
    if marked:
        ferry.recompute(model.layers[0])
    ferry.attach(model)
    with warnings.catch_warnings(action="error"):
        train(model, 7)
    synchronize(device)


@pytest.mark.no_sim
def test_compiled_blocks_are_offloaded_with_no_graph_break(device):
    def compiled():
        model = build(device)
        for layer in model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        return model

    model = compiled()
    rt = ferry.attach(model, **ZERO_BUDGET).runtime
    assert_same_bits(train(model, 4), train(compiled(), 4))
    assert saved_stats(rt)["offloaded_bytes"] > 0


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_lazy_and_scripted_parts_are_left_to_themselves(device):
    def make():
        torch.manual_seed(0)
        parts = [torch.jit.script(Block()) for _ in range(2)]
        return nn.Sequential(*parts, nn.LazyLinear(8)).to(device)

    model = make()
    rt = ferry.attach(model).runtime
    assert len(train(model, 1)) == 10
    assert saved_stats(rt)["saves"] > 0
    with pytest.raises(ferry.InvalidArgumentError, match="TorchScript"):
        ferry.attach(model[0])


def test_the_limit_joins_a_config_of_any_form(device, tmp_path):
    model = build(device)
    file = tmp_path / "ferry.txtpb"
    file.write_text('saved_tensors { compression: OFF }\ndevice { memory_limit: "50%" }')
    for config in ({"saved_tensors": {"compression": "OFF"}}, file.read_text(), file):
        stats = saved_stats(ferry.attach(model, config=config).runtime)
        assert (stats["compression"], stats["recompute"]) == ("OFF", "AUTO")
    assert saved_stats(ferry.attach(model).runtime)["compression"] == "LOSSLESS"
    with pytest.raises(ferry.InvalidArgumentError, match="give only one"):
        ferry.attach(model, memory_limit="1GiB", config=file)


@pytest.mark.parametrize("limit", ["lots", "0", 0, -1, "120%", "0%", "nan%", ""])
def test_a_bad_limit_is_refused_and_leaves_no_hook(device, limit):
    model = build(device)
    with pytest.raises(ferry.InvalidArgumentError, match=r"device\.memory_limit.*not a limit"):
        ferry.attach(model, memory_limit=limit)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ferry.attach(lambda x: x)
    with pytest.raises(TypeError, match="memory_limit="):
        ferry.attach(Model(), "20GiB")
    with pytest.raises(TypeError, match="90%"):
        ferry.attach(Model(), memory_limit=0.9)
