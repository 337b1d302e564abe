"""When and how the graphs of a model that is compiled by block are cut again."""

import contextlib

import pytest
import torch
from helpers import await_plan, saved_stats
from quick_compiler import QuickCompiler
from test_compiled import MIB, ROWS, WIDTH, Block, Model, attach, build, compile_blocks, gradients
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ferry
from ferry._compile import cuts, lifetimes

pytestmark = pytest.mark.no_sim


@pytest.fixture(autouse=True)
def on_the_cpu_with_no_graphs(device):
    if device.type != "cpu":
        pytest.skip("a GPU's libraries take workspaces, so no limit there is both tight and safe")
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class WithLogits(Model):
    def forward(self, x):
        return super().forward(x).repeat(1, 14).sin()


def just_missing(device, **options):
    """The first cut would fit but for the logits."""
    compiler = QuickCompiler()
    model = compile_blocks(build(device, WithLogits), backend=compiler, **options)
    return model, compiler, ferry.attach(model, memory_limit=13 * MIB + MIB // 2)


@pytest.mark.parametrize("loop", ["plain", "backward_in_step", "bad_first_batch"])
def test_blocks_that_just_miss_are_cut_again_beside_what_the_loss_saves(device, loop):
    model, compiler, handle = just_missing(device)
    if loop == "bad_first_batch":
        with pytest.raises(Exception, match="shape"):
            model(torch.ones(ROWS, WIDTH + 1))
        torch.compiler.reset()
    for _ in range(66):
        saves = saved_stats(handle.runtime)["saves"]
        with handle.step() if loop == "backward_in_step" else contextlib.nullcontext():
            model(torch.ones(ROWS, WIDTH, requires_grad=True)).sum().backward()
        await_plan(handle.runtime)
    first, second = compiler.saved_bytes
    assert first > second > first / 2
    assert saved_stats(handle.runtime)["saves"] == saves


def test_a_near_miss_is_not_cut_again_if_batches_vary(device):
    model, compiler, handle = just_missing(device, dynamic=True)
    for rows in [ROWS, ROWS, 400, ROWS - 1, 400, *[ROWS] * 12]:
        gradients(model, rows)
        await_plan(handle.runtime)
    assert len(compiler.saved_bytes) == 1


def test_a_second_cut_does_not_use_up_the_recompile_limit(device):
    model, compiler, handle = just_missing(device, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(10):
            gradients(model)
            await_plan(handle.runtime)
        assert torch._dynamo.config.recompile_limit == 1
    assert len(compiler.saved_bytes) == 2


class WithMask(Model):
    """Every block is given one large tensor beside its input."""

    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = lambda x, _, forward=layer.forward: forward(x)

    def forward(self, x):
        mask = torch.zeros(10 * ROWS, WIDTH)
        for layer in self.layers:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize("kind", [Model, WithMask])
def test_graphs_are_cut_again_when_the_optimizer_takes_the_room(device, kind):
    compiler = QuickCompiler()
    model = compile_blocks(build(device, kind), backend=compiler)
    model.ballast = nn.Parameter(torch.zeros(MIB))
    optimizer = torch.optim.Adam(model.parameters())
    rt = ferry.attach(model, optimizer, memory_limit=25 * MIB).runtime
    for _ in range(20):
        gradients(model)
        model.ballast.grad = torch.zeros(MIB)
        optimizer.step()
        await_plan(rt)
    first, second = compiler.saved_bytes
    assert first > second


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Model(), nn.Linear(WIDTH, 32 * WIDTH)

    def forward(self, x):
        return self.head(self.body(x)).sin().sum(-1)


@pytest.mark.parametrize(("is_head_compiled", "cuts_made"), [(True, 1), (False, 2)])
def test_only_logits_outside_the_graph_have_it_cut_again(
    device, monkeypatch, is_head_compiled, cuts_made
):
    compiler = QuickCompiler()
    model = build(device, WithHead)
    (model if is_head_compiled else model.body).compile(backend=compiler)
    rt = ferry.attach(model, memory_limit=26 * MIB).runtime
    gradients(model)
    # The CPU does not measure working tensors. These are the logits and their gradient.
    room = ferry._C.Policy.room
    monkeypatch.setattr(ferry._C.Policy, "room", lambda policy: room(policy) - 16 * MIB)
    for _ in range(5):
        gradients(model)
        await_plan(rt)
    assert len(compiler.saved_bytes) == cuts_made


def test_blocks_that_save_only_their_inputs_are_not_cut_again(device, monkeypatch):
    compiler = QuickCompiler()
    model = compile_blocks(build(device), backend=compiler)
    rt = attach(model, MIB).runtime
    gradients(model)
    monkeypatch.setattr(ferry._C.Policy, "room", lambda policy: MIB // 4)
    for _ in range(5):
        gradients(model)
        await_plan(rt)
    assert len(compiler.saved_bytes) == 1


def test_a_block_s_tensors_leave_before_the_next_block_runs(device):
    seen = []

    @torch.library.custom_op("ferry_tests::look", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        seen.append(saved_stats(rt)["offloaded_bytes"])
        return x.clone()

    look.register_fake(torch.empty_like)
    look.register_autograd(lambda _, gradient: gradient)

    class Looking(nn.Linear):
        def forward(self, x):
            return super().forward(look(x)).sin()

    model = nn.Sequential(*(Looking(WIDTH, WIDTH) for _ in range(3)))
    for block in model:
        block.compile(backend=QuickCompiler())
    rt = attach(model, 0).runtime
    model(torch.ones(ROWS, WIDTH))
    assert seen[0] < seen[1] < seen[2]


class Pyramid(Model):
    """As in a convolutional net, the later blocks have far smaller inputs."""

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x[: ROWS // 8].clone() if index == 2 else x)
        return x


def test_blocks_that_differ_in_size_share_the_room_by_it(device):
    compiler = QuickCompiler()
    model = compile_blocks(build(device, Pyramid), backend=compiler, dynamic=False)
    rt = ferry.attach(model, memory_limit=7 * MIB).runtime
    for _ in range(10):
        gradients(model)
        await_plan(rt)
    large, _, large_again, small_again = compiler.saved_bytes
    assert large_again > 4 * max(large, small_again)
    # The new graphs are measured too, though the first ones left ample room.
    assert 2 * large_again < saved_stats(rt)["peak_live_bytes"] < 6 * MIB


def test_tensors_that_one_kernel_makes_count_as_working_at_once():
    def branches(x, weight):
        shared = x @ weight
        return [(shared + shift) @ weight for shift in range(4)]

    def chain(x, weight):
        shared = last = x @ weight
        for _ in range(4):
            last = (shared + last) @ weight
        return last

    x, weight = torch.ones(ROWS, WIDTH), torch.ones(WIDTH, WIDTH)
    graphs = [make_fx(function, tracing_mode="fake")(x, weight) for function in (branches, chain)]
    assert [lifetimes.working_bytes(g.graph) / x.nbytes for g in graphs] == [5, 3]


def give_lean_cuts_working_tensors(monkeypatch, size):
    """Returns a list that will have what each cut saves, with PyTorch's usual one first."""
    saved = []

    def working_bytes(cut):
        saved.append(cut.saved_bytes)
        return 0 if cut.saved_bytes == saved[0] else size

    monkeypatch.setattr(cuts.Cut, "working_bytes", property(working_bytes))
    return saved


def test_a_cut_whose_working_tensors_barely_fit_is_avoided(monkeypatch):
    usual = give_lean_cuts_working_tensors(monkeypatch, 5 * MIB)
    compiler = QuickCompiler()
    model = compile_blocks(build("cpu"), backend=compiler)
    ferry.attach(model, memory_limit=7 * MIB)
    gradients(model)
    assert compiler.saved_bytes[0] >= usual[0]


class Chain(Block):
    """It has several lean cuts."""

    def forward(self, x):
        for _ in range(3):
            x = x + self.down(self.up(x)[:, : 2 * WIDTH].sin())
        return x


def test_a_cut_that_stays_is_found_if_lean_cuts_have_more_working_tensors(monkeypatch):
    give_lean_cuts_working_tensors(monkeypatch, 4 * MIB)
    monkeypatch.setattr(cuts, "_MANAGING_SECONDS", 1)
    compiler, model = QuickCompiler(), build("cpu")
    model.layers = nn.ModuleList(Chain() for _ in model.layers)
    ferry.attach(compile_blocks(model, backend=compiler), memory_limit=9 * MIB)
    gradients(model)
    assert len(model.layers) * compiler.saved_bytes[0] < 5 * MIB


@pytest.mark.parametrize(("limit", "may_rest"), [(6 * MIB, True), (5 * MIB, False)])
def test_a_first_cut_that_misses_by_less_than_the_estimate_s_error_may_rest(
    monkeypatch, limit, may_rest
):
    chances, chance = [], cuts._Pricer._chance_to_rest
    monkeypatch.setattr(cuts.Cut, "working_bytes", 4 * MIB)
    monkeypatch.setattr(
        cuts._Pricer, "_chance_to_rest", lambda *a: chances.append(chance(*a)) or chances[-1]
    )
    model = compile_blocks(build("cpu"), backend=QuickCompiler())
    ferry.attach(model, memory_limit=limit)
    gradients(model)
    assert max(chances) < 0.5
    assert (max(chances) > 0) == may_rest


def test_resetting_the_peaks_does_not_change_a_later_cut(device):
    model, compiler, handle = just_missing(device)
    for _ in range(10):
        handle.runtime.reset_peaks()
        gradients(model)
        await_plan(handle.runtime)
    first, second = compiler.saved_bytes
    assert first > second > first / 2


@pytest.mark.parametrize(("dynamic", "short_pass"), [(True, 9), (None, 9), (None, 12)])
def test_a_dynamic_graph_is_cut_for_the_longest_batch(device, dynamic, short_pass):
    model, _, handle = just_missing(device, dynamic=dynamic)
    for number in range(1, 20):
        handle.runtime.reset_peaks()
        with handle.runtime.scope("managed", "auto"):
            gradients(model, ROWS // 5 if number == short_pass else ROWS)
        await_plan(handle.runtime)
    stats = saved_stats(handle.runtime)
    assert 8 * MIB < stats["peak_live_bytes"] == stats["peak_device_bytes"]


def test_blocks_that_run_several_times_share_the_room_by_their_calls(device):
    compiler, model = QuickCompiler(), build(device)
    model.layers = nn.ModuleList([*model.layers[:2]] * 3)
    rt = ferry.attach(compile_blocks(model, backend=compiler), memory_limit=10 * MIB).runtime
    for number in range(7):
        if number == 6:
            rt.reset_peaks()
        gradients(model)
        await_plan(rt)
    stats = saved_stats(rt)
    assert len(compiler.saved_bytes) == 2
    assert 0 < stats["peak_live_bytes"] == stats["peak_device_bytes"]
