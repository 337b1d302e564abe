"""Real models give plain PyTorch's gradients, bit for bit, at every budget."""

import contextlib
import copy
import functools

import pytest
import torch
import torchvision
import transformers
from helpers import assert_same_bits, deterministic, runtime, saved_stats
from torch.utils.checkpoint import checkpoint

import ferry


class Case:
    """A model, its layers and a loss."""

    def __init__(self, name, device):
        torch.manual_seed(0)
        self.name = name
        if name == "resnet":
            block = torchvision.models.resnet.BasicBlock
            self.model = torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=10)
            # Its own pooling has no deterministic backward on the GPU.
            self.model.avgpool = Mean()
            self.model.layer3 = self.model.layer4 = torch.nn.Identity()
            self.model.fc = torch.nn.Linear(128, 10)
            self.batches = torch.randn(2, 4, 3, 32, 32, device=device)
        else:
            shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
            if name == "llama":
                shape |= {"intermediate_size": 88, "num_key_value_heads": 1}
            config = transformers.AutoConfig.for_model(
                name, vocab_size=64, bos_token_id=0, eos_token_id=0, **shape
            )
            self.model = transformers.AutoModelForCausalLM.from_config(config)
            self.batches = torch.randint(64, (2, 4, 32), device=device)
        self.model.to(device).train()

    def layers(self):
        kinds = (transformers.GradientCheckpointingLayer, torchvision.models.resnet.BasicBlock)
        return [module for module in self.model.modules() if isinstance(module, kinds)]

    def loss(self, index=0):
        batch = self.batches[index]
        out = self.model(batch) if self.name == "resnet" else self.model(batch, use_cache=False)[0]
        return out.float().log_softmax(-1).square().mean()


class Mean(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


def plain(case, hooks):
    with hooks():
        loss = case.loss()
    loss.backward()


def autocast(case, hooks):
    with hooks(), torch.autocast(case.batches.device.type, torch.bfloat16):
        loss = case.loss()
    loss.backward()


def accumulation(case, hooks):
    with hooks():
        case.loss(0).backward()
        first, second = case.loss(1), case.loss(0)
    first.backward()
    second.backward()


def retain_graph(case, hooks):
    with hooks():
        loss = case.loss()
    loss.backward(retain_graph=True)
    loss.backward()


def double_backward(case, hooks):
    with hooks(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        gradients = torch.autograd.grad(case.loss(), case.model.parameters(), create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
    del gradients
    penalty.backward()


def checkpointed(reentrant):
    def prepare(case):
        for layer in case.layers():

            def forward(x, *args, inner=layer.forward, **kwargs):
                return checkpoint(lambda x: inner(x, *args, **kwargs), x, use_reentrant=reentrant)

            layer.forward = forward

    return prepare


def compiled(case):
    torch.compiler.reset()
    # Inductor would need minutes of compiling for the CPU.
    backend = "inductor" if case.batches.is_cuda and case.name == "llama" else "aot_eager"
    for layer in case.layers():
        layer.compile(backend=backend)


def marked(case):
    for name, module in case.model.named_modules():
        if type(module).__name__.endswith("Norm") or name.endswith((".act", ".act_fn", ".maxpool")):
            ferry.recompute(module)


WAYS = {
    "plain": (None, plain),
    "autocast": (None, autocast),
    "accumulation": (None, accumulation),
    "retain_graph": (None, retain_graph),
    "double_backward": (None, double_backward),
    "checkpoint": (checkpointed(False), plain),
    "reentrant_checkpoint": (checkpointed(True), plain),
    "compile": (compiled, plain),
    "marks": (marked, plain),
    "marks_autocast": (marked, autocast),
    "marks_retain_graph": (marked, retain_graph),
    "marks_double_backward": (marked, double_backward),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_gradients_are_bit_identical_at_every_budget(device, name, way):
    case = Case(name, device)
    prepare, step = WAYS[way]
    if prepare:
        prepare(case)
    start = copy.deepcopy(case.model.state_dict())

    def outcome(hooks):
        case.model.load_state_dict(start)
        case.model.zero_grad()
        torch.manual_seed(1)
        with deterministic():
            step(case, hooks)
        gradients = [parameter.grad for parameter in case.model.parameters()]
        return gradients + [buffer.clone() for buffer in case.model.buffers()]

    expected = outcome(contextlib.nullcontext)
    unlimited = runtime(device)
    assert_same_bits(outcome(unlimited.saved_tensors), expected)
    total = saved_stats(unlimited)["peak_live_bytes"]
    assert total > 0
    assert saved_stats(unlimited)["offloaded_bytes"] == 0

    for share, compression in [(0.6, "OFF"), (0.25, "LOSSLESS"), (0, "OFF")]:
        budget = int(total * share)
        rt = runtime(device, budget, compression=compression)
        hooks = functools.partial(rt.saved_tensors, list(case.model.parameters()))
        # The first step is met unprepared, and the later ones follow a plan.
        for _ in range(3):
            assert_same_bits(outcome(hooks), expected)
        stats = saved_stats(rt)
        assert stats["live_bytes"] == 0
        assert stats["peak_device_bytes"] <= budget
        assert share > 0 or stats["offloaded_bytes"] > 0
