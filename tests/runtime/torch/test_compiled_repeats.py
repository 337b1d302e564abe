"""A compiled pass that is known to fit runs unmanaged, and any other does not."""

import contextlib
import gc

import pytest
import torch
from helpers import assert_same_bits, await_plan, saved_stats
from mixed import interrupts
from quick_compiler import QuickCompiler
from test_compiled import (
    MIB,
    ROWS,
    WIDTH,
    build,
    compile_blocks,
    compile_whole,
    gradients,
    wrap_blocks,
)

import ferry
from ferry._attach import repeats

pytestmark = pytest.mark.no_sim
# PyTorch's own cut saves about 12 MiB.
TIGHT, AMPLE = 24 * MIB, 400 * MIB


class Job:
    def __init__(self, device, room, way=compile_blocks):
        torch.compiler.reset()
        gradients(build(device))  # A GPU's libraries take their workspaces.
        self.compiler, self.inner = QuickCompiler(), build(device)
        gc.collect()
        self.limit = room + (torch.cuda.memory_allocated() if device.type == "cuda" else MIB)
        self.handle = ferry.attach(self.inner, memory_limit=self.limit)
        self.rt = self.handle.runtime
        self.model = way(self.inner, backend=self.compiler)
        self.first = [gradient.cpu() for gradient in gradients(self.model)]
        for _ in range(16):
            gradients(self.model)
            await_plan(self.rt)

    def is_managed(self, rows=ROWS):
        before = saved_stats(self.rt)["saves"]
        gradients(self.model, rows)
        return saved_stats(self.rt)["saves"] > before


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("room", [TIGHT, AMPLE])
def test_a_pass_that_fits_runs_unmanaged_on_the_same_graphs(device, room):
    job = Job(device, room)
    assert not job.is_managed()
    assert_same_bits([gradient.cpu() for gradient in gradients(job.model)], job.first)
    assert len(job.compiler.saved_bytes) == 1
    assert job.is_managed(8 * ROWS)


def compile_two_as_one_graph(model, **options):
    first = torch.compile(lambda x: model.layers[1](model.layers[0](x)), **options)
    rest = torch.nn.Sequential(*model.layers[2:])
    model.forward = lambda x: rest(first(x))
    compile_blocks(rest, **options)
    return model


@pytest.mark.parametrize(
    ("way", "graphs"), [(compile_blocks, 1), (wrap_blocks, 1), (compile_two_as_one_graph, 2)]
)
def test_most_blocks_lose_their_hooks_only_while_passes_are_unmanaged(device, way, graphs):
    def count_hooks():
        return sum(len(m._forward_pre_hooks) + len(m._forward_hooks) for m in job.inner.modules())

    job = Job(device, TIGHT, way)
    counts = []
    for _ in range(2):
        assert not job.is_managed()
        counts.append(count_hooks())
        ballast = torch.empty(2 * MIB, dtype=torch.uint8, device=device)
        job.inner.register_buffer("ballast", ballast)
        assert job.is_managed()
        counts.append(count_hooks())
        del job.inner.ballast, ballast
    assert counts[0] == counts[2] <= counts[1] - 3 == counts[3] - 3
    assert len(job.compiler.saved_bytes) == graphs
    job.is_managed()
    job.handle.close()
    assert count_hooks() == 0


@pytest.mark.parametrize("room", [TIGHT, AMPLE])
def test_one_graph_is_always_managed(device, room):
    assert Job(device, room, compile_whole).is_managed()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("way", [compile_blocks, lambda model, **_: model])
def test_a_scope_that_begins_in_mid_run_is_obeyed(device, way, inside):
    job = Job(device, AMPLE, way)
    assert not job.is_managed()
    before = saved_stats(job.rt)["offloaded_bytes"]

    @contextlib.contextmanager
    def offloading():
        step = job.handle.step if inside else contextlib.nullcontext
        with step(), job.rt.scope("all", "offload"):
            yield

    gradients(job.model, context=offloading)
    assert saved_stats(job.rt)["offloaded_bytes"] > before + 8 * MIB


def test_another_length_is_managed_and_keeps_the_limit(device):
    job = Job(device, TIGHT)
    assert job.is_managed(ROWS - 1)
    assert not job.is_managed()
    assert job.is_managed(2 * ROWS)
    assert saved_stats(job.rt)["peak_device_bytes"] < TIGHT


def test_a_pass_in_which_tensors_move_stays_managed(device):
    job = Job(device, TIGHT)
    job.inner.layers.extend([*job.inner.layers] * 5)
    assert all(job.is_managed() for _ in range(20))


def test_a_changed_input_still_raises(device):
    job = Job(device, TIGHT)
    x = torch.ones(ROWS, WIDTH, device=device, requires_grad=True).clone()
    loss = job.model(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_a_pass_that_takes_more_than_before_is_managed_from_there(device):
    job, held = Job(device, TIGHT), []
    job.inner.layers[0].register_forward_hook(
        lambda *_: held.append(torch.empty(8 * MIB, dtype=torch.uint8, device=device))
    )
    torch.cuda.reset_peak_memory_stats()
    assert job.is_managed()
    assert torch.cuda.max_memory_allocated() <= job.limit


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_no_hooks_behind(device):
    job = Job(device, TIGHT)
    x = torch.ones(ROWS, WIDTH, device=device, requires_grad=True)
    moments, _ = interrupts.run(lambda: job.model(x))
    for moment in [*range(0, 300, 7), *range(moments - 100, moments, 3)]:
        interrupts.run(lambda: job.model(x), moment)
        gradients(job.model)
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_inputs_whose_keys_are_tensors_are_compared_by_shape():
    first, same, longer = (repeats.shapes({torch.rand(n): 1}) for n in (2, 2, 3))
    assert first == same != longer
