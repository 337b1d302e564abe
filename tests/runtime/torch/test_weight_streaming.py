import pytest
import torch
from helpers import current_stream, delay, new_stream, on_stream, runtime, saved_stats
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from weight_fixtures import Block, run, same_gradients, same_weights, scaled_linear, stack, twins

import ferry


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


@pytest.fixture
def x(device):
    return torch.randn(4, 32, 64, device=device)


@pytest.mark.parametrize("slots", [1, 2, 3, 8])
def test_a_frozen_model_gives_the_same_bits_at_every_budget(rt, device, x, slots):
    plain, model = twins(stack().requires_grad_(False), device)
    streamer = rt.stream_weights(model, slots * Block.NBYTES)
    assert (streamer.num_slots, streamer.device_bytes) == (slots, slots * Block.NBYTES)
    for _ in range(2):
        assert torch.equal(run(model, x), run(plain, x))
    stats = rt.stats()["residency"]
    assert stats["fetched_bytes"] == (slots + 4 * (8 - slots)) * Block.NBYTES
    assert (stats["demand_fetches"], stats["written_back_bytes"]) == (1, 0)
    with torch.inference_mode():
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    streamer.close()
    assert rt.stats()["residency"]["device_bytes"] == 0
    rt.move(model, "device")
    assert torch.equal(run(model, x), run(plain, x))


def test_a_llama_runs_with_a_quarter_of_its_weights(rt, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=8,
        num_attention_heads=4,
        use_cache=False,
        attn_implementation="eager",
    )
    plain, model = twins(transformers.LlamaModel(config).requires_grad_(False), device)
    size = sum(p.nbytes for p in model.layers.parameters())
    assert rt.stream_weights(model.layers, size // 4, model=model).num_slots == 2
    x = torch.randn(2, 16, 64, device=device)
    got, wanted = (run(lambda x, m=m: m(inputs_embeds=x)[0], x) for m in (model, plain))
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("frozen", [False, True])
def test_saved_tensors_and_weights_both_stay_within_their_budgets(device, x, frozen):
    budgets = {"saved_tensors": 3 * x.nbytes, "residency": 2 * Block.NBYTES}
    rt = ferry.Runtime({key: {"device_budget": str(n)} for key, n in budgets.items()}, device)
    plain, model = twins(stack().requires_grad_(not frozen), device)
    rt.stream_weights(model)

    def forward(x):
        with rt.saved_tensors():
            return model(x)

    for _ in range(3):
        assert torch.equal(run(forward, x), run(plain, x))
    stats = rt.stats()
    assert stats["saved_tensors"]["offloaded_bytes"] > 0
    for key, budget in budgets.items():
        assert 0 < stats[key]["peak_device_bytes"] <= budget
    # Nothing of a slot counts as an activation.
    alone = ferry.Runtime(device=device)
    with alone.saved_tensors(resident=plain.buffers()):
        plain(x.clone().requires_grad_())
    wanted = alone.stats()["saved_tensors"]["peak_live_bytes"]
    assert stats["saved_tensors"]["peak_live_bytes"] == wanted


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(rt, device, x, reentrant):
    plain, model = twins(stack(), device)
    rt.stream_weights(model, 2 * Block.NBYTES)

    def by_block(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    def by_segment(x):
        return checkpoint_sequential(model, 2, x, use_reentrant=reentrant)

    assert torch.equal(run(by_block, x), run(plain, x))
    assert rt.stats()["residency"]["fetched_bytes"] == 14 * Block.NBYTES
    assert torch.equal(run(by_segment, x), run(plain, x))
    for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(got.grad, wanted.grad)


def test_a_checkpoint_of_several_frozen_blocks_finds_its_weights_in_place(rt, device, x):
    plain, model = twins(stack(3).requires_grad_(False), device)
    rt.stream_weights(model, Block.NBYTES)
    weight, seen = model[0].norm.weight, []
    model[0].norm.register_forward_hook(lambda norm, *_: seen.append(norm.weight.data_ptr()))
    assert torch.equal(run(lambda x: checkpoint(model, x, use_reentrant=False), x), run(plain, x))
    assert seen[0] == seen[1] != weight.data_ptr()
    assert model[0].norm.weight is weight


def test_training_writes_back_only_what_changed(rt, device, x):
    model = stack()
    model[5].up.weight = model[0].up.weight
    model.append(nn.BatchNorm1d(32)).append(nn.Linear(64, 64))
    model[1].requires_grad_(False)
    plain, model = twins(model, device)
    plain_optimizer, optimizer = (torch.optim.AdamW(m.parameters()) for m in (plain, model))
    streamer = rt.stream_weights(model[:9], 3 * Block.NBYTES, model=model)
    for _ in range(3):
        assert torch.equal(run(model, x), run(plain, x))
        plain_optimizer.step()
        streamer.step(optimizer)
        assert same_weights(model, plain)
        plain_optimizer.zero_grad()
        optimizer.zero_grad()
    trained = sum(p.nbytes for p in model[:9].parameters() if p.requires_grad)
    assert rt.stats()["residency"]["written_back_bytes"] == 3 * trained
    assert model[5].up.weight is model[0].up.weight


def test_kept_parameters_train_with_a_plain_optimizer(rt, device, x):
    model = stack().requires_grad_(False)
    for block in model[3:]:
        block.up.bias.requires_grad_()
    plain, model = twins(model, device)
    rt.stream_weights(model, "72KB", keep=[p for p in model.parameters() if p.requires_grad])
    for each in (plain, model):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(3):
            each(x).sum().backward()
            optimizer.step()
    assert same_weights(model, plain)


def test_changes_from_outside_are_never_lost(rt, device, x):
    plain, model = twins(stack(), device)
    streamer = rt.stream_weights(model, 3 * Block.NBYTES)
    run(model, x)
    state = stack().state_dict()
    for each in (plain, model):
        each.load_state_dict(state)
    assert torch.equal(model(x), plain(x))
    with streamer.resident(model[2]):
        assert model[2].up.weight.device == device
        model[2].up.weight.data.mul_(2)
    model[7].down.bias.data.zero_()
    plain[2].up.weight.data.mul_(2)
    plain[7].down.bias.data.zero_()
    assert same_weights(model, plain)
    assert torch.equal(run(model, x), run(plain, x))
    loss = model(x).sum()
    model.load_state_dict(state)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_composites_and_views_of_one_flat_storage(rt, device, x):
    def build():
        torch.manual_seed(1)
        flat = torch.randn(4, 64, 64, device=device) / 8
        blocks = []
        for weight in flat:
            linear = nn.Linear(64, 64, bias=False)
            linear.weight = nn.Parameter(weight)
            blocks.append(nn.Sequential(scaled_linear(64, device), linear))
        return nn.Sequential(*blocks)

    plain, model = build(), build()
    assert rt.stream_weights(model, "42KB").num_slots == 2
    for _ in range(2):
        assert torch.equal(run(model, x), run(plain, x))


def test_interleaved_passes_and_in_place_outputs(rt, device, x):
    layers = [m for _ in range(5) for m in (nn.Linear(64, 64), nn.ReLU(inplace=True))]
    plain, model = twins(nn.Sequential(*layers), device)
    rt.stream_weights(model[::2], "34KB")
    grads = []
    for each in (plain, model):
        x = x.detach().requires_grad_()
        first, second = each(x).sum(), each(each(x)).sum()
        first.backward(retain_graph=True)
        (first + second).backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_a_returned_view_of_a_weight_outlives_its_slot(rt, device, x):
    class Table(Block):
        def forward(self, x):
            return {"rows": self.up.weight[:32]}

    def forward(blocks):
        return lambda x: blocks[0](x)["rows"] * blocks[1](x)

    plain, model = twins(nn.ModuleList([Table(), Block()]), device)
    rt.stream_weights(model, Block.NBYTES)
    assert torch.equal(run(forward(model), x), run(forward(plain), x))
    assert torch.equal(model[0].up.weight.grad, plain[0].up.weight.grad)


def test_a_double_backward(rt, device, x):
    plain, model = twins(stack(3), device)
    rt.stream_weights(model, Block.NBYTES)
    for each in (plain, model):
        (grad,) = torch.autograd.grad(each(x.requires_grad_()).sum(), x, create_graph=True)
        grad.square().sum().backward()
    assert same_gradients(model, plain)


def test_compiled_blocks_under_autocast(rt, device, x):
    plain, model = twins(stack(4).requires_grad_(False), device)
    for block in [*plain, *model]:
        block.compile(backend="aot_eager")
    rt.stream_weights(model, 2 * Block.NBYTES)
    autocast = torch.autocast(device.type, torch.bfloat16)
    for _ in range(2):
        assert torch.equal(run(autocast(model), x), run(autocast(plain), x))


def test_a_loss_that_a_block_does_not_return(rt, device, x):
    class Leaky(Block):
        def forward(self, x):
            self.side_loss = self.up(self.norm(x)).sum()
            return super().forward(x)

    plain, model = twins(nn.Sequential(Leaky(), Block(), Block()), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    for each in (plain, model):
        each(x)
        each[0].side_loss.backward()
    assert same_gradients(model, plain)


@pytest.mark.streams
def test_backward_waits_for_the_weights_on_every_stream(rt, device, x):
    side = new_stream(device)

    class Forked(Block):
        def forward(self, pair):
            main = current_stream(device)
            side.wait_stream(main)
            with on_stream(device, side):
                second = self.up(pair[1]).tanh()
            first = self.down(pair[0]).tanh()
            main.wait_stream(side)
            pair[1].record_stream(side)
            second.record_stream(main)
            return first, second

    plain, model = twins(nn.Sequential(*(Forked() for _ in range(4))), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    for _ in range(2):
        delay(device)
        got, wanted = (run(lambda x, m=m: sum(m((x * 2, x * 3))), x) for m in (model, plain))
        assert torch.equal(got, wanted)


def test_a_block_that_ends_in_a_recompute_function(device, x):
    rt = runtime(device, 0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(3)]
    plain, model = twins(nn.Sequential(*blocks), device)
    for block in model:
        ferry.recompute(block[1])
    rt.stream_weights(model, "20KB")

    def forward(x):
        with rt.saved_tensors():
            return model(x)

    assert torch.equal(run(forward, x), run(plain, x))
    assert same_gradients(model, plain)
    assert saved_stats(rt)["recomputed_bytes"] > 0


def test_reversible_layers_call_the_parts_of_blocks_in_backward(rt, device, x):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, blocks):
            ctx.blocks, ctx.inputs = blocks, []
            for block in blocks:
                ctx.inputs.append(x)
                x = block.down(block.norm(x))
            return x

        @staticmethod
        def backward(ctx, grad):
            for block, x in zip(ctx.blocks[::-1], ctx.inputs[::-1], strict=True):
                with torch.enable_grad():
                    leaf = x.detach().requires_grad_()
                    block.down(block.norm(leaf)).backward(grad)
                grad = leaf.grad
            return grad, None

    plain, model = twins(stack(4), device)
    rt.stream_weights(model, 2 * Block.NBYTES)
    got, wanted = (run(lambda x, m=m: Reversible.apply(x, m), x) for m in (model, plain))
    assert torch.equal(got, wanted)
    assert same_gradients(model, plain)


def test_a_penalty_on_the_weights_outside_their_blocks(rt, device, x):
    plain, model = twins(stack(3), device)
    rt.stream_weights(model, Block.NBYTES)
    for each in (plain, model):
        penalty = sum(p.square().sum() + p.to(device).sum() for p in each.parameters())
        (each(x).sum() + penalty).backward()
    for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert got.is_cpu
        torch.testing.assert_close(got.grad, wanted.grad)


def test_errors_leave_the_streamer_working(rt, device, x):
    plain, model = twins(stack(), device)
    with pytest.raises(ferry.InvalidArgumentError, match="device_budget"):
        rt.stream_weights(model, "1KB")
    with pytest.raises(ferry.InvalidArgumentError, match="contains another"):
        rt.stream_weights([model[0], model[0].up])
    with pytest.raises(ferry.InvalidArgumentError, match=r"0\.weight.*meta"):
        rt.stream_weights([nn.Linear(1, 1, device="meta")])
    streamer = rt.stream_weights(model, 2 * Block.NBYTES)
    with pytest.raises(ferry.Error, match="streamed already"):
        rt.stream_weights(model)
    with pytest.raises(RuntimeError, match="shape"):
        model(x[..., :3])

    def fail(grad):
        raise KeyError

    middle = model[:4](x)
    middle.register_hook(fail)
    with pytest.raises(KeyError):
        model[4:](middle).sum().backward()
    assert torch.equal(run(model, x), run(plain, x))
    loss = model(x).sum()
    model[3].double()
    with pytest.raises(ferry.Error, match=r"3\.norm\.weight.*converted"):
        model(x)
    streamer.close()
    with pytest.raises(ferry.Error, match="closed"):
        loss.backward()


def test_a_small_buffer_keeps_updates_that_raise_no_version(rt, device, x):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(64, 64, bias=False)
            self.register_buffer("calls", torch.zeros(64))

        def forward(self, x):
            self.calls.data.add_(1)
            return super().forward(x) + self.calls

    plain, model = twins(nn.Sequential(*[Counting() for _ in range(4)]), device)
    with rt.stream_weights(model, "40KiB"):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    assert same_weights(model, plain)


def test_a_fused_step_on_the_host_is_noticed(rt, device, x):
    plain, model = twins(stack(), device)
    with rt.stream_weights(model, 8 * Block.NBYTES), torch.no_grad():
        before = model(x)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.zero_grad()
        plain.load_state_dict(model.state_dict())
        assert torch.equal(model(x), plain(x))
        assert not torch.equal(model(x), before)


def test_a_model_made_in_inference_mode_streams_and_reloads(rt, device, x):
    with torch.inference_mode():
        plain, model = twins(stack(), device)
        with rt.stream_weights(model, 8 * Block.NBYTES):
            assert torch.equal(model(x), plain(x))
            halved = {name: value / 2 for name, value in plain.state_dict().items()}
            plain.load_state_dict(halved)
            model.load_state_dict(halved)
            assert torch.equal(model(x), plain(x))


def test_a_large_buffer_is_streamed_and_written_back(rt, device, x):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(8192, 64))

        def forward(self, x):
            return x + self.calls.add_(1)[0]

    plain, model = twins(nn.Sequential(*[Counting() for _ in range(3)]), device)
    with rt.stream_weights(model, "4MiB") as streamer:
        assert streamer.num_slots == 2
        for _ in range(2):
            assert torch.equal(model(x), plain(x))
    assert same_weights(model, plain)


def test_blocks_with_only_small_buffers_run(rt, device, x):
    norms = [nn.BatchNorm1d(32, affine=False) for _ in range(2)]
    plain, model = twins(nn.Sequential(nn.Linear(64, 64), *norms), device)
    with rt.stream_weights(model, "1MiB"):
        assert torch.equal(run(model, x), run(plain, x))
