"""Under torch.compile, Ferry cuts graphs for the limit and moves tensors while they run."""

import contextlib
import copy
import inspect
import pickle
import threading
import warnings

import pytest
import torch
from helpers import assert_same_bits, runtime, saved_stats
from quick_compiler import QuickCompiler
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.utils.checkpoint import checkpoint

import ferry

MIB = 1 << 20
ROWS, WIDTH, LAYERS = 1024, 64, 6
pytestmark = pytest.mark.no_sim


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def build(device, kind=Model):
    torch.manual_seed(0)
    return kind().to(device)


def sequence():
    return nn.Sequential(*(Block() for _ in range(LAYERS)))


def attach(model, budget, **saved_tensors):
    section = {"device_budget": str(budget), "recompute": "AUTO", **saved_tensors}
    return ferry.attach(model, memory_limit=None, config={"saved_tensors": section})


def gradients(model, rows=ROWS, context=contextlib.nullcontext, backwards=1):
    model.zero_grad()
    device = next(model.parameters()).device
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows)).to(device)
    with context():
        loss = model(x.requires_grad_()).square().mean()
    for left in reversed(range(backwards)):
        loss.backward(retain_graph=left > 0)
    return [weight.grad for weight in model.parameters()]


def compile_whole(model, **options):
    return torch.compile(model, **options)


def compile_whole_in_place(model, **options):
    model.compile(**options)
    return model


def compile_blocks(model, **options):
    for block in model.modules():
        if isinstance(block, Block):
            block.compile(**options)
    return model


def compile_forwards(model, **options):
    for block in model.modules():
        if isinstance(block, Block):
            block.forward = torch.compile(block.forward, **options)
    return model


def wrap_blocks(model, **options):
    layers = getattr(model, "layers", model)
    for index, block in enumerate(layers):
        layers[index] = torch.compile(block, **options)
    return model


WAYS = [compile_whole, compile_whole_in_place, compile_blocks, compile_forwards, wrap_blocks]


@pytest.mark.parametrize(
    ("order", "kind"), [("before", Model), ("before", sequence), ("after_running", Model)]
)
@pytest.mark.parametrize("way", WAYS)
def test_attach_and_compile_go_in_any_order(device, way, order, kind):
    expected = gradients(build(device, kind))
    model, compiler = build(device, kind), QuickCompiler()
    handle = attach(model, 4 * MIB) if order == "before" else None
    model = way(model, backend=compiler, fullgraph=True)
    if order == "after_running":
        gradients(model)
    handle = handle or attach(model, 4 * MIB)
    before = len(compiler.saved_bytes)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(10):
            # The quick compiler runs the same kernels under any cut, but not those of eager mode.
            torch.testing.assert_close(gradients(model), expected)
    assert len(compiler.saved_bytes) == before + 1
    stats = saved_stats(handle.runtime)
    assert stats["saves"] > 10 * LAYERS
    assert stats["peak_device_bytes"] <= 5 * MIB
    assert stats["live_bytes"] == 0
    # Each hook in a graph would cost its guards in every step.
    assert not any(m._forward_hooks for m in model.modules() if isinstance(m, nn.Linear))


@pytest.mark.parametrize("way", [compile_whole, compile_blocks])
def test_a_graph_serves_only_the_limit_that_it_was_cut_for(device, way):
    compiler = QuickCompiler()
    model, other = (way(build(device), backend=compiler) for _ in range(2))
    expected = gradients(other)
    for budget in (1 << 30, 10 * MIB, MIB):
        with attach(model, budget):
            assert_same_bits(gradients(model), expected)
            gradients(other)
    usual, roomy, tight, tighter = compiler.saved_bytes
    assert usual == roomy > tight > tighter
    assert inductor_config.custom_partitioner_fn is None


def test_declared_recompute_keeps_the_cut_of_pytorch(device):
    compiler = QuickCompiler()
    expected = gradients(compile_whole(build(device), backend=compiler))
    torch.compiler.reset()
    model = compile_whole(build(device), backend=compiler)
    rt = attach(model, 2 * MIB, recompute="DECLARED").runtime
    for _ in range(5):
        assert_same_bits(gradients(model), expected)
    assert compiler.saved_bytes == [compiler.saved_bytes[0]] * 2
    assert saved_stats(rt)["peak_device_bytes"] <= 4 * MIB < compiler.saved_bytes[0] / 2


def test_the_programs_own_budget_and_partitioner_are_kept(device):
    class Own(CustomPartitionerFn):
        calls = 0

        def __call__(self, *arguments, **keywords):
            Own.calls += 1
            return torch._functorch.partitioners.min_cut_rematerialization_partition(
                *arguments, **keywords
            )

        def uuid(self):
            return "own"

    own = Own()
    for setting in (
        lambda: torch._functorch.config.patch(activation_memory_budget=0.9),
        lambda: inductor_config.patch(custom_partitioner_fn=own),
    ):
        compiler = QuickCompiler()
        model = compile_blocks(build(device), backend=compiler)
        with setting():
            gradients(model)
            with attach(model, MIB):
                gradients(model)
        assert compiler.saved_bytes == [compiler.saved_bytes[0]] * 2
    assert Own.calls == 2


@pytest.mark.parametrize("way", [compile_whole, compile_blocks])
def test_dynamic_shapes_compile_once(device, way):
    plain, compiler = way(build(device), backend=QuickCompiler(), dynamic=True), QuickCompiler()
    model = way(build(device), backend=compiler, dynamic=True)
    rt = attach(model, MIB).runtime
    for rows in (1500, 1100, 2000, 1300, 1501, 1100):
        assert_same_bits(gradients(model, rows), gradients(plain, rows))
    assert len(compiler.saved_bytes) == 1
    assert saved_stats(rt)["offloaded_bytes"] > 0


def test_a_graph_that_was_compiled_under_a_budget_runs_without_it(device):
    model, rt = compile_whole(build(device), backend=QuickCompiler()), runtime(device, 2 * MIB)
    expected = gradients(model, context=rt.saved_tensors, backwards=2)
    assert saved_stats(rt)["offloaded_bytes"] > 4 * MIB
    assert_same_bits(gradients(model, backwards=2), expected)
    with pytest.raises(ferry.Error, match="other saved-tensor hooks have copied"):
        gradients(
            model,
            context=lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
        )


def test_a_changed_input_of_a_graph_raises_as_without_ferry(device):
    model = compile_whole(build(device), backend=QuickCompiler())
    attach(model, MIB)
    x = torch.randn(ROWS, WIDTH, device=device, requires_grad=True).clone()
    loss = model(x).sum()
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_inside_compiled_code_warns_unless_a_step_encloses_it(device):
    model = build(device)
    handle = attach(model, 2 * MIB)
    step = torch.compile(lambda x: model(x).sum(), backend=QuickCompiler(), fullgraph=True)
    x = torch.randn(ROWS, WIDTH, device=device)
    with pytest.warns(RuntimeWarning, match="inside compiled code"):
        step(x).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with handle.step():
            loss = step(x)
    loss.backward()
    assert saved_stats(handle.runtime)["saves"] > LAYERS


def test_an_attached_container_can_be_copied_replicated_and_exported(device):
    model, x = build(device, sequence), torch.randn(4, WIDTH, device=device)
    with attach(model, MIB), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert (
            type(copy.deepcopy(model)) is type(pickle.loads(pickle.dumps(model))) is nn.Sequential
        )
        replica = model._replicate_for_data_parallel()
        replica._modules = {"0": nn.Identity()}
        assert replica.forward(x) is x
        assert list(inspect.signature(model.forward).parameters) == ["input"]
        torch.export.export(model, (x,))
    assert type(model) is nn.Sequential


class Broken(Model):
    def forward(self, x):
        x = self.layers[2](self.layers[1](self.layers[0](x)))
        torch._dynamo.graph_break()
        return self.layers[5](self.layers[4](self.layers[3](x)))


def test_the_graphs_of_a_model_share_its_room(device):
    compiler = QuickCompiler()
    model = compile_whole(build(device, Broken), backend=compiler)
    rt = attach(model, 8 * MIB).runtime
    gradients(model)
    assert len(compiler.saved_bytes) == 2
    assert saved_stats(rt)["peak_live_bytes"] < 11 * MIB  # Each would fit by itself, with 6.3.


def test_a_shorter_model_with_the_same_limit_keeps_more(device):
    compiler = QuickCompiler()
    for layers in (1, LAYERS):
        model = compile_blocks(build(device), backend=compiler)
        del model.layers[layers:]
        with attach(model, 4 * MIB):
            gradients(model)
    short, long = compiler.saved_bytes
    assert short > long


def test_passes_that_overlap_on_two_threads_leave_the_compiler_as_it_was(device):
    compiler, began, may_go_on = QuickCompiler(), threading.Event(), threading.Event()
    model = compile_blocks(build(device), backend=compiler)

    def pause(*_):
        began.set()
        may_go_on.wait()

    model.layers[0].register_forward_pre_hook(torch.compiler.disable(pause))
    attach(model, MIB)
    thread = threading.Thread(target=gradients, args=[model])
    with runtime(device).saved_tensors():
        thread.start()
        began.wait()
    may_go_on.set()
    thread.join()
    assert max(compiler.saved_bytes) < MIB
    assert inductor_config.custom_partitioner_fn is None


class Shortcut(Block):
    def __init__(self):
        super().__init__()
        self.side = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))

    def forward(self, x):
        return super().forward(x) + self.side(x)


def test_with_no_room_a_block_keeps_only_its_input(device):
    compiler = QuickCompiler()
    model = build(device, lambda: nn.Sequential(*(Shortcut() for _ in range(LAYERS))))
    attach(compile_blocks(model, backend=compiler), 0)
    gradients(model)
    weights = sum(weight.nbytes for weight in model[0].parameters())
    assert compiler.saved_bytes[0] <= 4 * ROWS * WIDTH + weights


class GroupedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            heads = layer(x).view(4, -1, 8, WIDTH // 4).transpose(1, 2).split([4, 2, 2], 1)
            mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
            x = mixed.transpose(1, 2).reshape(x.shape)
        return x


def test_grouped_query_attention_is_cut(device):
    compiler = QuickCompiler()
    model = compile_whole(build(device, GroupedAttention), backend=compiler)
    with torch.autocast(device.type, torch.bfloat16):
        expected = gradients(model)
        attach(model, 0)
        torch.testing.assert_close(gradients(model), expected, rtol=0.05, atol=1e-4)
    usual, tight = compiler.saved_bytes
    assert tight < usual


class Scatters(nn.Module):
    """Tempts Inductor to reuse the memory of saved tensors, and to change them in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        rows = torch.arange(0, len(x), 7, device=x.device)
        for layer in self.layers:
            x = checkpoint(self.scatter, layer(x).sin() @ layer.weight, rows, use_reentrant=False)
        return x

    @staticmethod
    def scatter(y, rows):
        return y.index_put((rows,), y.new_ones(()), accumulate=True).sin()


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = x.view(-1, WIDTH, 16, 16)
        for layer in self.layers:
            x = layer(x).relu()
        return x


class PooledImages(Images):
    """Inductor saves only some of its tensors channels-last."""

    def forward(self, x):
        return super().forward(x).mean((2, 3))


def test_tensors_that_move_keep_the_layouts_that_inductor_chose(device):
    model, expected = compile_whole(build(device, PooledImages), fullgraph=True), []

    def note(tensor):
        if tensor.shape == (16, WIDTH, 16, 16):
            expected.append(list(tensor.stride()))
        return tensor

    gradients(model, 4 * ROWS, lambda: torch.autograd.graph.saved_tensors_hooks(note, lambda t: t))
    torch.compiler.reset()
    rt = runtime(device, 0)
    gradients(model, 4 * ROWS, rt.saved_tensors)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        gradients(model, 4 * ROWS, rt.saved_tensors)
    moved = [event.concrete_inputs[1] for event in profile.events() if event.name == "ferry::save"]
    # The first is the input, which stays.
    assert moved and sorted(moved) == sorted(expected[1:])
    # On a GPU, Inductor leaves so small a net in the program's layout.
    assert len(set(map(tuple, moved))) == 2 or device.type == "cuda"


@pytest.mark.parametrize("kind", [Scatters, Images, PooledImages])
def test_inductor_gives_the_same_bits_when_tensors_move(device, kind):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        model = compile_whole(build(device, kind), fullgraph=True)
        expected = gradients(model, backwards=2)
        torch.compiler.reset()
        rt = runtime(device, 0)
        for _ in range(3):
            assert_same_bits(gradients(model, context=rt.saved_tensors, backwards=2), expected)
    stats = saved_stats(rt)
    assert stats["peak_device_bytes"] < stats["peak_live_bytes"]
    assert inductor_config.allow_buffer_reuse
    assert inductor_config.inplace_buffers
