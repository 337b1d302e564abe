"""The hooks, one behaviour at a time."""

import contextlib
import gc
import re
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_bits,
    current_stream,
    delay,
    new_stream,
    on_stream,
    runtime,
    saved_stats,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import ferry

N = 1 << 18  # Floats in a MiB.
MIB = 1 << 20
BUDGETS = [0, 2 * MIB, "unlimited"]
IN_PLACE = "modified by an inplace operation"
DENSE = pytest.mark.no_sim("sim has only dense tensors")


@pytest.fixture
def x(device):
    return torch.randn(N, device=device, requires_grad=True)


def chain(x, length=6):
    """Saves `length` tensors of x's size."""
    y = x * 2
    for _ in range(length):
        y = y.sin()
    return y.sum()


def gradient(x, forward, hooks=contextlib.nullcontext):
    with hooks():
        loss = forward(x)
    return torch.autograd.grad(loss, x)


def round_trip(rt, make):
    """Saves what `make` returns, lets go of it, and restores it."""
    with rt.saved_tensors() as hooks:
        packed = [hooks.pack_hook(tensor) for tensor in make()]
    return [hooks.unpack_hook(each) for each in packed]


def test_an_offloaded_activation_is_really_freed(device, x):
    with runtime(device, 0).saved_tensors():
        a = x * 2
        storage = StorageWeakRef(a.untyped_storage())
        loss = chain(a.sin())
        del a
    assert storage.expired()
    loss.backward()


def test_other_hooks_take_over_while_they_are_innermost(device, x):
    rt, seen = runtime(device, 0), []
    theirs = torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t)
    with rt.saved_tensors():
        loss = chain(x, 1)
        with theirs:
            loss = loss + chain(x, 2)
        loss = loss + chain(x, 4)
    loss = loss + chain(x, 8)
    assert len(seen) == 2
    assert saved_stats(rt)["saves"] == 5


def test_a_wrapped_unpack_hook_is_still_called(device, x):
    hooks, calls = runtime(device, 0).saved_tensors(), []

    def unpack(packed):
        calls.append(packed)
        return hooks.unpack_hook(packed)

    mixed = torch.autograd.graph.saved_tensors_hooks(hooks.pack_hook, unpack)
    assert_same_bits(gradient(x, chain, lambda: mixed), gradient(x, chain))
    assert len(calls) == 6


def test_a_save_shows_its_unpack_hook_and_data(device, x):
    with runtime(device, 0).saved_tensors():
        y = (x * 2).sin().sin()
    raw = y.grad_fn._raw_saved_self
    unpack, packed = raw.unpack_hook, raw.data
    del y, raw
    assert_same_bits([unpack(packed)], [(x * 2).sin().detach()])


@pytest.mark.no_sim("Dynamo does not know sim")
def test_compiled_autograd_unpacks_saves(device, x):
    expected = gradient(x, chain)
    with runtime(device, 0).saved_tensors():
        loss = chain(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same_bits([x.grad], expected)


def test_anomaly_mode_still_names_the_forward_line(device, x):
    with torch.autograd.set_detect_anomaly(True), runtime(device, 0).saved_tensors():
        y = x.sin()
    assert "y = x.sin()" in y.grad_fn.metadata["traceback_"][-1]


def test_no_python_frame_runs_for_a_saved_tensor(device, x):
    frames = []
    with runtime(device, 0).saved_tensors(), torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        try:
            chain(x).backward()
        finally:
            sys.setprofile(None)
    assert chain.__code__ in frames
    assert not [code for code in frames if code.co_filename.startswith(ferry.__path__[0])]


@pytest.mark.parametrize("frozen", [False, True])
def test_parameters_and_their_views_are_recognised(device, frozen):
    layer = torch.nn.Linear(512, 512, device=device).requires_grad_(not frozen)
    rt = runtime(device, 0)
    with rt.saved_tensors():
        loss = layer(torch.ones(2, 512, device=device, requires_grad=True) * 2).sum()
    stats = saved_stats(rt)
    assert stats["resident_hits"] == 1
    assert stats["live_bytes"] == (0 if frozen else 2 * 512 * 4)
    loss.backward()


@pytest.mark.parametrize("form", [torch.nn.Module.buffers, lambda m: m, lambda m: m.table])
def test_resident_tensors_are_neither_moved_nor_counted(device, x, form):
    module = torch.nn.Module()
    table = module.table = torch.nn.Buffer(torch.randn(2 * N, device=device))
    rt = runtime(device, 0)
    with rt.saved_tensors(resident=form(module)):
        loss = (x * table[N:]).sum()
    stats = saved_stats(rt)
    assert (stats["resident_hits"], stats["live_bytes"]) == (1, 0)
    assert_same_bits(torch.autograd.grad(loss, x), [table[N:]])
    with pytest.raises(TypeError, match="Tensor"):
        rt.saved_tensors(resident=torch.nn.Linear(1, 1).named_parameters())


def test_backward_sees_a_parameter_whose_data_was_swapped(device, x):
    weight = torch.nn.Parameter(torch.ones(N, device=device))
    with runtime(device, 0).saved_tensors():
        loss = (x * 1 * weight).sum()
    weight.data = torch.full_like(weight, 3)
    assert torch.autograd.grad(loss, x)[0].eq(3).all()


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize(
    "kind",
    ["activation", "view", "output", "parameter", "cpu", pytest.param("sparse", marks=DENSE)],
)
def test_an_in_place_change_raises_as_in_plain_pytorch(device, x, budget, kind):
    def run(hooks):
        with hooks():
            if kind == "sparse":
                a = torch.eye(4, device=device).to_sparse()
                y = torch.sparse.mm(a, x[:16].view(4, 4))
            elif kind == "output":
                y = a = x.exp()
            else:
                a = {"parameter": x, "cpu": x.cpu() * 2}.get(kind, x * 2)
                y = a.sin()
            loss = y.sum() + chain(x).to(y.device)
        with torch.no_grad():
            (a[5:9] if kind == "view" else a).mul_(2)
        del a, y
        with pytest.raises(RuntimeError, match=IN_PLACE + r".* version \d; expected version \d"):
            loss.backward()

    run(contextlib.nullcontext)
    run(runtime(device, budget).saved_tensors)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_storage_saved_again_after_a_change_is_saved_anew(device, x, budget):
    def forward(x):
        a = x * 2
        unused = a.sin()
        return a.add_(1).cos().sum() + 0 * unused.detach().sum()

    assert_same_bits(
        gradient(x, forward, runtime(device, budget).saved_tensors), gradient(x, forward)
    )


def test_one_storage_with_several_version_counters(device):
    def make():
        whole = torch.zeros(2 * N, device=device)
        first, second = whole.unsafe_chunk(2)
        yield first.add_(1)
        yield torch.ones(N, device=device)
        yield second.add_(2)

    first, _, second = round_trip(runtime(device, 0), make)
    assert first.eq(1).all()
    assert second.eq(2).all()


@pytest.mark.no_sim("sim has no fused cells")
@pytest.mark.parametrize("cell", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_rnn_cells(device, x, cell):
    cell = cell(64, 64, device=device)

    def forward(x):
        state = None
        for row in x.view(4, -1, 64):
            state = cell(row, state)
        return state[0].sum()

    assert_same_bits(gradient(x, forward, runtime(device, 0).saved_tensors), gradient(x, forward))


def test_a_restored_tensor_changed_in_backward_cannot_be_used_again(device, x):
    class Destructive(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            ctx.save_for_backward(a)
            return a.square()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(2 * grad)

    with runtime(device, 0).saved_tensors():
        loss = Destructive.apply(x * 2).sum()
    assert_same_bits(torch.autograd.grad(loss, x, retain_graph=True), [x * 8])
    with pytest.raises(RuntimeError, match=IN_PLACE):
        loss.backward()


def test_views_come_back_with_their_strides_and_alignment_and_move_once(device):
    values = torch.randn(512, 512, device=device)

    def views(base):
        flat = base.view(-1)
        return [
            base,
            flat[3:],
            base[::3, 1::2],
            base.t(),
            flat.unfold(0, 8, 3),
            base[7].expand(5, 512),
            flat.view(torch.int16)[1:],
        ]

    rt = runtime(device, 0)
    restored = round_trip(rt, lambda: views(values.clone()))
    assert_same_bits(restored, views(values))
    for actual, expected in zip(restored, views(values), strict=True):
        assert actual.stride() == expected.stride()
        assert actual.data_ptr() % 64 == expected.data_ptr() % 64
    assert saved_stats(rt)["offloaded_bytes"] == MIB


def test_a_small_view_moves_only_its_span(device):
    rt = runtime(device, 0)
    (restored,) = round_trip(rt, lambda: [torch.arange(8 * N, device=device)[N : N + 1000]])
    assert restored.tolist() == list(range(N, N + 1000))
    assert 8000 <= saved_stats(rt)["offloaded_bytes"] < 16000


@pytest.mark.parametrize("compression", ["OFF", "LOSSLESS"])
def test_every_dtype_and_bit_pattern_survives(device, compression):
    names = "bool uint8 int64 float16 bfloat16 float32 float64 complex32 complex128 float8_e8m0fnu"
    dtypes = [getattr(torch, name) for name in names.split()]
    raw = torch.randint(256, (1 << 16,), dtype=torch.uint8, device=device)
    rt = runtime(device, 0, compression=compression)
    restored = round_trip(rt, lambda: [raw.clone().view(dtype) for dtype in dtypes])
    assert [tensor.dtype for tensor in restored] == dtypes
    assert all(torch.equal(tensor.view(torch.uint8), raw) for tensor in restored)


def test_new_tensors_at_a_freed_address_are_new_storages(device):
    rt = runtime(device, 0)
    restored = round_trip(rt, lambda: (torch.full((N,), i, device=device) for i in range(20)))
    assert [tensor[-1].item() for tensor in restored] == list(range(20))
    assert saved_stats(rt)["peak_live_bytes"] == 20 * N * 8


class Subclass(torch.Tensor):
    pass


UNUSUAL = {
    "sparse": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "empty": lambda x: x[:0],
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag,
    "zero": lambda x: torch._efficientzerotensor(4, device=x.device),
    "named": lambda x: x.refine_names("a", "b"),
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "nested": lambda x: torch.nested.nested_tensor([x, x[1:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged),
    "meta": lambda x: x.to("meta"),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
}


@DENSE
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_pass_through_and_are_counted(device, kind):
    if kind == "named" and not hasattr(torch.Tensor, "refine_names"):
        pytest.skip("this PyTorch has no named tensors")
    with warnings.catch_warnings(action="ignore"):
        tensor = UNUSUAL[kind](torch.randn(4, 4, device=device))
    rt = runtime(device, 0)
    assert round_trip(rt, lambda: [tensor])[0] is tensor
    stats = saved_stats(rt)
    assert (stats["passed_through"], stats["peak_live_bytes"]) == (1, 0)


@pytest.mark.parametrize("kind", ["conjugate", "subclass", "wrapper"])
def test_gradients_through_unusual_tensors(device, x, kind):
    def forward(x):
        return UNUSUAL[kind](x).sin().abs().square().sum()

    if kind == "wrapper":
        x = TwoTensor(x.detach(), x.detach() * 2).requires_grad_()
        forward = chain
    rt = runtime(device, 0)
    (actual,), (expected,) = gradient(x, forward, rt.saved_tensors), gradient(x, forward)
    assert type(actual) is type(expected)
    assert_same_bits([getattr(actual, "b", actual)], [getattr(expected, "b", expected)])
    assert saved_stats(rt)["passed_through"] > 0


@pytest.mark.streams
def test_cpu_tensors_pass_through_a_gpu_runtime(device):
    x = torch.randn(N, requires_grad=True)
    rt = runtime(device, 0)
    assert_same_bits(gradient(x, chain, rt.saved_tensors), gradient(x, chain))
    assert saved_stats(rt)["passed_through"] == 6


@pytest.mark.parametrize("budget", [0, 1 << 14])
def test_unused_branches_dropped_graphs_and_exceptions_leak_nothing(device, budget):
    x = torch.randn(1024, device=device, requires_grad=True)
    rt = runtime(device, budget)
    gc.disable()
    try:
        for step in range(100):
            with contextlib.suppress(KeyboardInterrupt), rt.saved_tensors():
                used, unused = chain(x), chain(x.exp())
                if step % 3 == 0:
                    raise KeyboardInterrupt
                if step % 3 == 1:
                    used.backward()
            del used, unused
            assert saved_stats(rt)["live_bytes"] == 0
    finally:
        gc.enable()


def test_interleaved_micro_batches_hold_the_budget(device, x):
    rt = runtime(device, 3 * MIB)
    expected = [gradient(x, lambda x, n=n: chain(x, n)) for n in (4, 5, 6)]

    def forward(length):
        with rt.saved_tensors():
            return chain(x, length)

    for _ in range(3):
        first, second = forward(4), forward(5)
        assert_same_bits(torch.autograd.grad(first, x), expected[0])
        third = forward(6)
        assert_same_bits(torch.autograd.grad(second, x), expected[1])
        assert_same_bits(torch.autograd.grad(third, x), expected[2])
    assert 0 < saved_stats(rt)["peak_device_bytes"] <= 3 * MIB


def test_one_context_serves_many_steps_and_its_budget_comes_back(device, x):
    rt = runtime(device, 6 * MIB)
    hooks = rt.saved_tensors()
    for _ in range(10):
        gradient(x, chain, lambda: hooks)
    stats = saved_stats(rt)
    assert (stats["offloaded_bytes"], stats["peak_device_bytes"]) == (0, 6 * MIB)


def test_changing_shapes_pin_nothing_after_the_largest(device, x):
    rt = runtime(device, MIB)
    for _ in range(2):
        gradient(x, chain, rt.saved_tensors)
    pinned = rt.stats()["pinned_pool"]["slabs_pinned"]
    for step in range(30):

        def forward(x, size=N - 5003 * step):
            return chain(x[:size])

        assert_same_bits(gradient(x, forward, rt.saved_tensors), gradient(x, forward))
    assert rt.stats()["pinned_pool"]["slabs_pinned"] == pinned
    assert saved_stats(rt)["peak_device_bytes"] <= MIB


def test_the_pinned_limit_raises_and_the_runtime_goes_on(device, x):
    config = 'pinned_pool { limit: "4MiB" } saved_tensors { device_budget: "0" }'
    rt = ferry.Runtime(config, device)
    with pytest.raises(torch.OutOfMemoryError, match="limit"):
        gradient(x, lambda x: chain(x, 10), rt.saved_tensors)

    def short(x):
        return chain(x, 2)

    assert_same_bits(gradient(x, short, rt.saved_tensors), gradient(x, short))


def test_scopes_and_rules_place_what_they_tag(device, x):
    rules = [{"tag": "layer[01]", "placement": "OFFLOAD"}]
    rt = runtime(device, rules=rules)

    @rt.scope("head", "exclude")
    def head(x):
        return chain(x, 4)

    with rt.saved_tensors():
        losses = [head(x)]
        for name in ["layer0", "layer2"]:
            with rt.scope(name):
                losses.append(chain(x, 2))
                with rt.scope("attention", "keep"):
                    losses.append(chain(x, 1))
    stats = saved_stats(rt)
    assert (stats["passed_through"], stats["offloaded_bytes"]) == (4, 2 * MIB)
    assert stats["live_bytes"] == 6 * MIB
    with pytest.raises(ValueError, match="offload"), rt.scope("a", "host"):
        pass


def test_a_graph_outlives_its_runtime(device, x):
    with runtime(device, 0).saved_tensors():
        loss = chain(x)
    gc.collect()
    assert_same_bits(torch.autograd.grad(loss, x), gradient(x, chain))


@pytest.mark.parametrize("shared", [False, True])
def test_threads(device, x, shared):
    expected, results = gradient(x, chain), []
    runtimes = [runtime(device, 2 * MIB) for _ in range(1 if shared else 3)]

    def train(rt):
        results.extend(gradient(x, chain, rt.saved_tensors) for _ in range(5))

    threads = [threading.Thread(target=train, args=[rt]) for rt in (runtimes * 3)[:3]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 15
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.streams
def test_copies_follow_a_delayed_side_stream(device, x):
    rt, stream = runtime(device, MIB), new_stream(device)
    for scale in range(1, 5):

        def forward(x, scale=scale):
            delay(device)
            return chain(x * scale)

        expected = gradient(x, forward)
        stream.wait_stream(current_stream(device))
        with on_stream(device, stream):
            actual = gradient(x, forward, rt.saved_tensors)
        stream.synchronize()
        assert_same_bits(actual, expected)


@pytest.mark.streams
def test_a_tensor_from_another_stream_is_not_reused_under_its_copy(device):
    rt, side = runtime(device, 0), new_stream(device)

    def make():
        for value in range(4):
            with on_stream(device, side):
                tensors = [torch.full((N,), value, device=device)]
            current_stream(device).wait_stream(side)
            delay(device)
            yield tensors.pop()

    assert [tensor.unique().tolist() for tensor in round_trip(rt, make)] == [[0], [1], [2], [3]]


@pytest.mark.streams
def test_a_view_of_a_restored_tensor_stays_valid_for_a_recorded_stream(device):
    rt, side = runtime(device, 0), new_stream(device)
    view = round_trip(rt, lambda: [torch.full((N,), 7.0, device=device)])[0][10:]
    side.wait_stream(current_stream(device))
    view.record_stream(side)
    with on_stream(device, side):
        delay(device)
        copy = view.clone()
    del view
    _reuse = [torch.zeros(N, device=device) for _ in range(8)]
    side.synchronize()
    assert copy.eq(7).all()


@pytest.mark.gpu
def test_memory_stays_bounded_with_the_host_far_ahead(device):
    x = torch.randn(16 * N, device=device, requires_grad=True)
    rt = runtime(device, 32 * MIB)

    def peak(steps, hooks):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_reserved()
        delay(device, 50)
        for _ in range(steps):
            gradient(x, lambda x: chain(x, 16), hooks)
        return torch.cuda.max_memory_reserved() - start

    peak(3, rt.saved_tensors)
    pinned = rt.stats()["pinned_pool"]["reserved_bytes"]
    assert peak(100, rt.saved_tensors) < peak(1, contextlib.nullcontext) / 2
    assert rt.stats()["pinned_pool"]["reserved_bytes"] == pinned
    assert rt.stats()["device"]["reserved_bytes"] == 0


def test_everything_that_pythons_engine_overrides_is_accounted_for():
    """hook_supply.cc stands in for that engine, and would silently drop a new override."""
    folders = (Path(torch.__file__).parent, Path(sys.base_prefix))  # pip's and conda's
    headers = (folder / "include/torch/csrc/autograd/python_engine.h" for folder in folders)
    header = next(filter(Path.exists, headers))
    overrides = set(re.findall(r"[^~\w](\w+)\([^()]*\)\s+override", header.read_text()))
    forwarded = {"execute", "make_anomaly_metadata", "get_node_creation_hooks"}
    only_while_a_graph_runs = {"thread_init", "thread_on_exception", "execute_with_graph_task"}
    assert overrides - forwarded - only_while_a_graph_runs == {"get_default_saved_variable_hooks"}


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs a newer PyTorch"
)
def test_node_creation_hooks_still_run(device):
    rt = ferry.Runtime("", device)
    x = torch.ones(4, device=device, requires_grad=True)
    seen = []
    with torch.autograd.graph.node_creation_hook(seen.append), rt.saved_tensors():
        y = x.sin()
    assert y.grad_fn in seen
