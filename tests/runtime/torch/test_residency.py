import copy
import json
import os
import struct
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from weight_fixtures import Scaled, scaled_linear

import ferry
from ferry import _C, compat

MIB = 1 << 20


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def is_pinned(tensor):
    return _C.is_pooled(tensor) and (tensor.is_pinned() or not torch.cuda.is_available())


def resident_set():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def tied_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    model[1][0].weight = model[0].weight
    model.register_buffer("column", model[0].weight.detach()[2:, 3])
    model.register_buffer("nothing", torch.empty(0, 3))
    model[1][0].bias.requires_grad_(False)
    return model


def test_moves_keep_ties_views_gradients_and_the_optimizers_objects(rt, device):
    model = tied_model().to(device)
    model.column = model[0].weight.detach()[2:, 3]
    plain = copy.deepcopy(model)
    params = list(model.parameters())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (plain, model)]
    x = torch.randn(4, 8, device=device)
    for to in ("pinned", "pageable", "pinned"):
        for each in (plain, model):
            each(x).square().sum().backward()
        rt.move(model, to)
        assert all(p.is_cpu and is_pinned(p) == (to == "pinned") for p in params)
        assert model[0].weight.grad.is_cpu
        assert model.column.untyped_storage() is model[0].weight.untyped_storage()
        rt.move(model, "device", non_blocking=True)
        for optimizer in optimizers:
            optimizer.step()
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert [p.requires_grad for p in params] == [True, True, False, True, True]
    assert torch.equal(model.column, model[0].weight[2:, 3])
    for got, wanted in zip(params, plain.parameters(), strict=True):
        assert got.device == device
        assert torch.equal(got, wanted)


def test_a_composite_moves_as_one_and_leaves_nothing_behind(rt, device):
    linear = scaled_linear(8, device)
    weight, x = linear.weight, torch.randn(2, 8, device=device)
    weight.tag = "mine"
    wanted = linear(x)
    old_codes = weakref.ref(weight.codes.untyped_storage())
    rt.move(linear, "pinned")
    assert old_codes() is None
    assert weight.is_cpu
    assert is_pinned(weight.codes)
    assert is_pinned(weight.scale)
    rt.move(linear, "device")
    assert linear.weight is weight
    assert isinstance(weight, Scaled)
    assert isinstance(weight, nn.Parameter)
    assert weight.tag == "mine"
    assert torch.equal(linear(x), wanted)


def test_a_failed_move_leaves_every_weight_where_it_was(rt, device):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).to(device)
    model(torch.ones(512, device=device)).sum().backward()

    def places():
        return [(p.data_ptr(), p.grad.data_ptr()) for p in model[:2].parameters()]

    before = places()
    small = ferry.Runtime('pinned_pool { limit: "2MiB" }', device)
    with pytest.raises(ferry.OutOfMemoryError, match=r"pinned_pool\.limit"):
        small.move(model, "pinned")
    assert places() == before
    model.append(scaled_linear(8, device))
    held = weakref.ref(model[2].weight)
    with pytest.raises(ferry.Error, match="weak reference"):
        rt.move(model, "pinned")
    assert places() == before
    assert held().codes.device == device
    with pytest.raises(ferry.InvalidArgumentError, match="'cuda'"):
        rt.move(model, "cuda")


def test_round_trips_pin_nothing_more(rt):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    reserved = []
    for _ in range(20):
        rt.move(model, "pinned", non_blocking=True)
        rt.move(model, "device", non_blocking=True)
        reserved.append(rt.stats()["pinned_pool"]["reserved_bytes"])
    assert reserved[-1] == reserved[1]


def test_pin_reaches_every_child():
    model = tied_model()
    model.append(scaled_linear(8, "cpu"))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    values = [p.clone() for p in model[:2].parameters()]
    with pytest.warns(UserWarning, match="stays unpinned"):
        compat.pin_module(model)
    assert all(map(is_pinned, [*model[:2].parameters(), model.column, model[2].weight.codes]))
    assert all(map(torch.equal, model[:2].parameters(), values))
    assert model[1][0].weight is model[0].weight
    assert model[0].weight.requires_grad


@pytest.mark.parametrize("pinned", [False, True])
def test_free_returns_every_childs_memory(pinned):
    model = nn.Sequential(nn.Sequential(nn.Linear(4096, 4096)), nn.LSTM(1024, 1024), tied_model())
    if pinned:
        compat.pin_module(model)
    compat.free_module_storage(nn.Linear(1, 1))
    before = resident_set()
    compat.free_module_storage(model)
    assert before - resident_set() > 90 * MIB
    assert not any(t.numel() for t in [*model.parameters(), *model.buffers()])
    assert model[2][1][0].weight is model[2][0].weight


@pytest.mark.gpu
def test_free_returns_device_memory(rt, device):
    model = nn.Sequential(nn.Linear(8192, 8192, device=device))
    before = torch.cuda.memory_reserved()
    rt.free(model)
    assert before - torch.cuda.memory_reserved() >= 256 * MIB


def test_compat_replaces_and_zeroes():
    module = nn.BatchNorm1d(2).double()
    compat.replace_param(module, "weight", torch.ones(3))
    assert isinstance(module.weight, nn.Parameter)
    assert not module.weight.requires_grad
    compat.zero_param(module, "bias")
    compat.zero_buffer(module, "running_mean")
    compat.replace_buffer(module, "running_var", None)
    compat.zero_buffer(module, "running_var")
    compat.zero_param(module, "missing")
    assert (module.bias.shape, module.bias.dtype) == ((0,), torch.float64)
    assert (module.running_mean.numel(), module.running_var) == (0, None)


def test_compat_move_reports_errors(device):
    model = tied_model()
    wanted = model.column.clone()
    compat.move_module_to(model, device)
    assert model.column.device == device
    compat.move_module_to(model, "cpu")
    assert torch.equal(model.column, wanted)
    model[1].append(nn.Linear(1, 1, device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        compat.move_module_to(model, device)
    assert model[0].weight.is_cpu
    compat.move_module_to(model, "meta")
    assert model[0].weight.is_meta
    assert model[0].weight.requires_grad


@pytest.mark.gpu
def test_a_slow_reader_sees_the_weights_that_were_evicted(device):
    model = nn.Linear(1024, 1024, device=device)
    wanted, side = model.weight.detach().clone(), torch.cuda.Stream()
    seen = torch.empty_like(wanted)
    torch.cuda.synchronize()
    compat.record_module_stream(model, side)
    with torch.cuda.stream(side), torch.no_grad():
        torch.cuda._sleep(400_000_000)
        seen.copy_(model.weight)
    compat.move_module_to(model, "cpu", non_blocking=True)
    litter = [torch.zeros_like(wanted) for _ in range(8)]
    torch.cuda.synchronize()
    del litter
    assert torch.equal(seen, wanted)
    assert torch.equal(model.weight, wanted.cpu())


def write_safetensors(path, tensors):
    header, data = {"__metadata__": {"note": "caf\u00e9"}}, b""
    for name, (dtype, tensor) in tensors.items():
        raw = bytes(tensor.detach().reshape(-1).view(torch.uint8).tolist())
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_safetensors_load_into_pinned_memory_without_a_copy(rt, device, tmp_path):
    source = nn.Linear(4, 3).bfloat16()
    scale = torch.tensor(4.0).to(torch.float8_e8m0fnu)
    path = tmp_path / "model.safetensors"
    tensors = {name: ("BF16", p) for name, p in source.named_parameters()}
    write_safetensors(path, {"scale": ("F8_E8M0", scale), **tensors})
    checkpoint = rt.load_safetensors(tmp_path)
    assert checkpoint.metadata == {"note": "caf\u00e9"}
    assert checkpoint.pop("scale").float().item() == 4
    model = nn.Linear(4, 3, device="meta")
    model.load_state_dict(checkpoint, assign=True)
    assert is_pinned(model.weight)
    with rt.stream_weights([model]):
        assert model.weight.data_ptr() == checkpoint["weight"].data_ptr()
        x = torch.ones(4, dtype=torch.bfloat16, device=device)
        assert torch.equal(model(x), source.to(device)(x))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ferry.Error, match=r"model\.safetensors.*cut short"):
        rt.load_safetensors(path)


def test_a_model_made_in_inference_mode_pins_and_moves(rt, device):
    with torch.inference_mode():
        model, x = nn.Linear(8, 8), torch.randn(2, 8, device=device)
        expected = copy.deepcopy(model).to(device)(x)
    compat.pin_module(model)
    assert is_pinned(model.weight)
    rt.move(model, "device")
    with torch.inference_mode():
        assert torch.equal(model(x), expected)


def test_a_flattened_model_is_not_moved_out_of_its_buffer(rt, device):
    model = nn.Linear(8, 8, device=device)
    flat = rt.buffers.flatten(model.parameters())
    rt.move(model, "device")
    with pytest.raises(ferry.InvalidArgumentError, match="flat buffer"):
        rt.move(model, "pinned")
    flat.param_data.fill_(3)
    assert model.weight.eq(3).all()
    assert model.weight.grad is model.weight.main_grad


def test_a_lazy_module_moves_before_its_first_call(device):
    model = nn.LazyLinear(3)
    compat.move_module_to(model, "cpu")
    compat.pin_module(model)
    compat.move_module_to(model, device)
    assert model(torch.ones(2, 8, device=device)).shape == (2, 3)


def test_a_composite_may_have_a_part_that_is_no_tensor(device):
    class Sharded(torch.Tensor):
        def __new__(cls, local, mesh):
            self = cls._make_wrapper_subclass(cls, local.shape, device=local.device)
            self.local, self.mesh = local, mesh
            return self

        def __tensor_flatten__(self):
            return ["local", "mesh"], None

        @staticmethod
        def __tensor_unflatten__(parts, context, size, stride):
            return Sharded(parts["local"], parts["mesh"])

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return Sharded(op(args[0].local, *args[1:], **(kwargs or {})), args[0].mesh)

    rt, module, mesh = ferry.Runtime(device=device), torch.nn.Module(), object()
    module.register_buffer("weight", Sharded(torch.ones(4), mesh))
    rt.pin(module)
    with rt.stream_weights([module], "1KB") as streamer, streamer.resident(module):
        assert module.weight.local.device == device
    rt.move(module, "device")
    assert module.weight.mesh is mesh
    assert torch.equal(module.weight.local, torch.ones(4, device=device))
