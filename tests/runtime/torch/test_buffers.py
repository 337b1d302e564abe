import inspect

import pytest
import torch
from helpers import current_stream, delay, new_stream, on_stream, synchronize
from torch import nn

import ferry
from ferry import compat


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


@pytest.mark.parametrize("pinned", [False, True])
def test_add_copies_into_aligned_views(rt, device, pinned):
    buffer = rt.buffers.allocate("b", 1024, torch.bfloat16, pinned=pinned, alignment=256)
    source = torch.randn(4, 8, device=device).bfloat16().t()
    buffer.add(source[0, :3])
    view = buffer.add(source)
    assert view.data_ptr() % 256 == 0
    assert view.is_contiguous()
    assert torch.equal(view.to(device), source)
    assert torch.equal(buffer.get_data()[128:], view.flatten())
    assert buffer.high_water_bytes() == 320
    with pytest.raises(ferry.OutOfMemoryError, match='"b" has 768'):
        buffer.allocate(769)
    with pytest.raises(ferry.InvalidArgumentError, match="float32"):
        buffer.add(source.float())
    assert buffer.numel_in_use() == 160


def test_gradients_flow_until_a_reset_makes_the_view_stale(rt, device):
    buffer = rt.buffers.allocate("b", 16, torch.float32)
    x = torch.randn(4, device=device, requires_grad=True)
    view = buffer.add(x)
    loss = view.sin().sum()
    with torch.inference_mode():
        later = buffer.add(x)
    loss.backward(retain_graph=True)
    assert torch.equal(x.grad, x.cos())
    whole = buffer.get_data()
    assert not buffer.is_stale(view)
    buffer.reset()
    assert all(map(buffer.is_stale, [view, later[1:], whole]))
    assert not any(map(buffer.is_stale, [buffer.allocate(2), buffer.get_data(), buffer.data]))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_registry(rt):
    ring = rt.buffers.allocate_ring("r", 2, 8, torch.float8_e8m0fnu)
    assert rt.buffers.get("r 1") is ring.buffers[1] is rt.buffers.get_ring("r").buffers[1]
    assert ring.get_next_buffer().allocate((2, 2)).dtype == torch.float8_e8m0fnu
    with pytest.raises(ferry.Error, match="already allocated"):
        rt.buffers.allocate("r 0", 1, torch.int8)
    rt.buffers.remove("r")
    with pytest.raises(ferry.NotFoundError, match="r 0"):
        rt.buffers.get("r 0")
    assert rt.buffers.allocate("r 0", 1, torch.int8).dtype == torch.int8


def test_buffers_from_the_config(device):
    config = 'buffers { buffer { name: "b" numel: 6 dtype: "bf16" track_usage: true } }'
    buffer = ferry.Runtime(config, device).buffers.get("b")
    buffer.add(torch.ones(3, dtype=torch.bfloat16))
    assert buffer.get_data().tolist() == [1, 1, 1]
    assert buffer.average_usage() == 0.5


def test_workspaces_keep_their_address_while_frozen(rt):
    first = rt.buffers.get_tensor((4, 4), torch.float32, "w")
    rt.buffers.freeze()
    assert rt.buffers.get_tensor([3], torch.float32, "w").data_ptr() == first.data_ptr()
    with pytest.raises(ferry.Error, match="frozen"):
        rt.buffers.get_tensor([17], torch.float32, "w")
    rt.buffers.unfreeze()
    assert rt.buffers.get_tensor([17], torch.float32, "w").shape == (17,)


def mlp(device):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 3)).to(device)


def test_flat_buffers_train_like_plain_parameters(rt, device):
    plain, model = mlp(device), mlp(device)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (plain, model)]
    flat = rt.buffers.flatten(
        model.named_parameters(),
        data_parallel_size=2,
        bucket_size=100,
        use_distributed_optimizer=True,
    )
    assert [bucket.grad_data.numel() for bucket in flat.buckets] == [128, 384]
    assert flat.buckets[0].params[0] is model[2].bias
    x = torch.randn(5, 10, device=device)
    for zero in (flat.zero_grad, optimizers[1].zero_grad, flat.zero_grad):
        zero()
        optimizers[0].zero_grad()
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            each(x).sum().backward()
            each(2 * x).sum().backward()
            optimizer.step()
        assert torch.equal(flat.buckets[0].grad_shard(1)[:60], plain[2].weight.grad.flatten())
        assert torch.equal(flat.buckets[0].param_shard(0)[:3], plain[2].bias)
    with pytest.raises(ferry.InvalidArgumentError, match="already"):
        rt.buffers.flatten(model.parameters())


def test_a_write_through_param_data_is_one_through_data(rt, device):
    plain, flattened = (nn.Parameter(torch.ones(4, device=device)) for _ in range(2))
    flat = rt.buffers.flatten([flattened])
    for weight, data in ((plain, plain.data), (flattened, flat.param_data)):
        loss = weight.square().sum()
        data.mul_(3)
        loss.backward()
    assert torch.equal(flattened.grad, plain.grad)


def test_main_grads_accumulate_in_their_own_dtype(rt, device):
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16, device=device))
    flat = rt.buffers.flatten([weight], grad_dtype=torch.float32)
    for factor in (1024, 1):
        (weight * factor).backward()
    assert (weight.grad, weight.main_grad.item(), flat.grad_data.item()) == (None, 1025, 1025)
    mixed = [("a", nn.Parameter(torch.ones(1))), ("b", nn.Parameter(torch.ones(1).double()))]
    with pytest.raises(ferry.InvalidArgumentError, match='"b"'):
        rt.buffers.flatten(mixed)


@pytest.mark.streams
def test_reuse_waits_for_a_reader_on_another_stream(rt, device):
    buffer = rt.buffers.allocate("b", 4, torch.float32)
    ones, twos = torch.ones(4, device=device), torch.full((4,), 2.0, device=device)
    seen, side = torch.zeros_like(ones), new_stream(device)
    view = buffer.add(ones)
    buffer.record_stream(side)
    side.wait_stream(current_stream(device))
    with on_stream(device, side):
        delay(device)
        seen.copy_(view)
    buffer.reset()
    buffer.add(twos)
    synchronize(device)
    assert torch.equal(seen, ones)


@pytest.mark.gpu
def test_a_graph_captures_buffers_and_freezes_workspaces(rt, device):
    buffer = rt.buffers.allocate("b", 4, torch.float32)
    x = torch.ones(4, device=device)
    rt.buffers.get_tensor([4], torch.float32, "w")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.reset()
        out = torch.mul(buffer.add(x), 2, out=rt.buffers.get_tensor([4], torch.float32, "w"))
    with pytest.raises(ferry.Error, match="frozen"):
        rt.buffers.get_tensor([5], torch.float32, "w")
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [6] * 4


@pytest.mark.gpu
def test_nccl_reduces_a_bucket_in_place(rt, device, tmp_path):
    dist = torch.distributed
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = mlp(device)
        flat = rt.buffers.flatten(model.parameters(), use_distributed_optimizer=True)
        model(torch.ones(10, device=device)).sum().backward()
        bucket = flat.buckets[0]
        dist.reduce_scatter_tensor(bucket.grad_shard(0), bucket.grad_data)
        assert model[2].bias.grad.tolist() == [1, 1, 1]
    finally:
        dist.destroy_process_group()


def test_compat_buffer(device, capsys):
    buffer = compat.allocate_mem_buff("compat", 8, torch.float32, True)
    assert compat.get_mem_buff("compat") is buffer
    assert (buffer.name, buffer.numel, buffer.data.device) == ("compat", 8, device)
    assert list(inspect.signature(compat.MemoryBuffer).parameters) == [
        *("name", "numel", "dtype", "track_usage")
    ]
    buffer.print_average_usage()
    assert buffer.add(torch.ones(2, 3)).shape == (2, 3)
    for bad in (torch.ones(3), torch.ones(1, dtype=torch.int32)):
        with pytest.raises(AssertionError):
            buffer.add(bad)
    assert buffer.get_data().tolist() == [1] * 6
    assert (buffer._start, buffer.in_use_value, buffer.total_value) == (6, 6, 8)
    buffer.print_average_usage()
    assert capsys.readouterr().out.splitlines() == [
        "> building the compat memory buffer with 8 num elements and torch.float32 dtype "
        "(0.0 MB)...",
        " > usage of compat memory buffer: no samples yet",
        " > usage of compat memory buffer: 75.00 %",
    ]
    with pytest.raises(AssertionError, match="already allocated"):
        compat.allocate_mem_buff("compat", 8, torch.float32, True)
    with pytest.raises(KeyError):
        compat.get_mem_buff("missing")


def test_compat_notices_a_saved_view_changed_through_get_data(device):
    buffer = compat.MemoryBuffer("shared", 8, torch.float32, False)
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    buffer.add(torch.zeros(3, device=device))
    loss = (buffer.add(torch.full((2, 2), 2.0, device=device)) * weight).sum()
    assert buffer.get_data().tolist() == [0, 0, 0, 2, 2, 2, 2]
    buffer.get_data().mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compat_notices_a_saved_view_changed_through_data_in_every_round(device):
    buffer = compat.MemoryBuffer("whole", 4, torch.float32, False)
    data, weight = buffer.data, torch.ones(4, device=device, requires_grad=True)
    for _ in range(3):
        loss = (buffer.add(torch.ones(4, device=device)) * weight).sum()
        data.mul_(5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        buffer.reset()
        assert buffer.data is data
        assert not buffer.is_stale(data)


def test_compat_notices_saved_data_that_the_next_round_overwrites(device):
    buffer = compat.MemoryBuffer("again", 4, torch.float32, False)
    buffer.add(torch.ones(4, device=device))
    loss = (buffer.data * torch.ones(4, device=device, requires_grad=True)).sum()
    buffer.reset()
    buffer.add(torch.zeros(4, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex128])
@pytest.mark.parametrize("inference", [False, True])
def test_compat_views_lie_end_to_end_until_a_reset(device, dtype, inference):
    buffer = compat.MemoryBuffer("parts", 12, dtype, False)
    shapes = [(0,), (), (2, 3), (4, 0), (5,), (0, 2)]
    sources = [torch.randint(2, shape, device=device).to(dtype) for shape in shapes]
    with torch.inference_mode(inference):
        views = [buffer.add(source) for source in sources]
    assert [view.storage_offset() for view in views if view.numel()] == [0, 1, 7]
    for view, source in zip(views, sources, strict=True):
        assert torch.equal(view, source)
        assert (view.dtype, view.is_contiguous(), view.is_inference()) == (dtype, True, False)
        assert 0 <= view.storage_offset() <= buffer.numel
    assert torch.equal(buffer.data, torch.cat([source.flatten() for source in sources]))
    buffer.reset()
    assert all(buffer.is_stale(view) for view in views)
    assert not buffer.is_stale(buffer.add(sources[2]))


def test_gradients_flow_through_a_compat_view_alone(device):
    buffer = compat.MemoryBuffer("gradients", 8, torch.float32, False)
    x = torch.randn(4, device=device, requires_grad=True)
    view = buffer.add(x)
    assert not buffer.add(torch.ones(2, device=device)).requires_grad
    assert not buffer.get_data().requires_grad
    (3 * view).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_compat_views_follow_data_that_has_grown(device):
    buffer = compat.MemoryBuffer("grown", 8, torch.float32, False)
    buffer.add(torch.zeros(2, device=device))
    buffer.data.resize_(1 << 20)
    assert buffer.add(torch.ones(3, device=device)).storage_offset() == 2
    assert buffer.get_data().tolist() == [0, 0, 1, 1, 1]


def test_a_buffer_whose_data_was_freed_refuses_a_view(rt, device):
    for buffer in (
        rt.buffers.allocate("freed", 8, torch.float32),
        compat.MemoryBuffer("freed", 8, torch.float32, False),
    ):
        buffer.data.untyped_storage().resize_(0)
        with pytest.raises(ferry.Error, match='"freed" has been shrunk or freed'):
            buffer.add(torch.ones(4, device=device))


def test_a_workspace_whose_data_was_freed_is_refused(rt):
    rt.buffers.get_tensor([8], torch.float32, "w").untyped_storage().resize_(0)
    with pytest.raises(ferry.Error, match='"w" has been shrunk or freed'):
        rt.buffers.get_tensor([8], torch.float32, "w")


def test_flat_gradients_are_refused_while_freed_and_zeroed_once_restored(rt, device):
    model = nn.Linear(8, 8, device=device)
    flat = rt.buffers.flatten(model.parameters(), use_distributed_optimizer=True)
    storage = flat.grad_data.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    for use in (lambda: flat.buckets[0].grad_shard(0), flat.zero_grad):
        with pytest.raises(ferry.Error, match="flat buffer has been shrunk or freed"):
            use()
    # It is likely to get the block that the gradients had.
    other = torch.ones(flat.grad_data.numel(), device=device)
    storage.resize_(size)
    flat.grad_data.fill_(1)
    flat.zero_grad()
    assert not flat.grad_data.any()
    assert other.all()


def test_flat_gradients_are_zeroed_where_they_have_moved_to(rt, device):
    model = nn.Linear(8, 8, device=device)
    flat = rt.buffers.flatten(model.parameters())
    address = flat.grad_data.fill_(1).data_ptr()
    flat.grad_data.untyped_storage().resize_(1 << 20)
    assert flat.grad_data.data_ptr() != address
    flat.zero_grad()
    assert not model.weight.grad.any()


def test_a_compat_buffer_whose_data_was_replaced_refuses_a_view(device):
    buffer = compat.MemoryBuffer("swapped", 8, torch.float32, False)
    buffer.data = torch.zeros(8, device=device)
    buffer.reset()
    with pytest.raises(ferry.Error, match='"swapped" has been replaced'):
        buffer.add(torch.ones(4, device=device))


def test_compat_ring_skips_no_buffer():
    ring = compat.RingMemBuffer("ring", 2, 4, torch.float32, False)
    assert compat.get_mem_buff("ring 1") is ring.buffers[1]
    for _ in range(ring.num_buffers):
        ring.get_next_buffer().add(torch.ones(1))
    with pytest.raises(AssertionError, match="already in use"):
        ring.get_next_buffer()
    ring.buffers[0].reset()
    assert ring.get_next_buffer() is ring.buffers[0]


def test_a_compat_ring_reports_its_index():
    ring = compat.RingMemBuffer("indexed", 2, 8, torch.float32, False)
    assert ring._index == -1
    for index in (0, 1, 0):
        assert ring.get_next_buffer() is ring.buffers[index]
        assert ring._index == index
