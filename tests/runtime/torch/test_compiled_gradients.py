"""A whole compiled model accumulates its gradients inside the graph."""

import pytest
import torch
from helpers import ZERO_BUDGET, assert_same_bits
from quick_compiler import QuickCompiler
from torch import nn

import ferry

pytestmark = pytest.mark.no_sim


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def build(device, kind):
    torch.manual_seed(0)
    return kind().to(device)


class Wide(nn.Module):
    """Its weights are large enough for their gradients to be accumulated inside the graph."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).sin()
        return x


def with_tensor_hook(model, loss, seen):
    with model.layers[1].weight.register_hook(lambda gradient: seen.append(gradient.clone())):
        loss().backward()


def with_accumulation_hook(model, loss, seen):
    with model.layers[1].weight.register_post_accumulate_grad_hook(
        lambda w: seen.append(w.grad + 0)
    ):
        loss().backward()


def with_accumulator_hook(model, loss, seen):
    node = torch.autograd.graph.get_gradient_edge(model.layers[1].weight).node
    with node.register_hook(lambda _, gradients: seen.append(gradients[0].clone())):
        loss().backward()


def with_weight_in_the_last_operation(model, loss, seen):
    weight = model.layers[1].weight
    (loss() * weight).backward(torch.ones_like(weight))


def twice(model, loss, seen):
    value = loss()
    value.backward(retain_graph=True)
    value.backward()


BACKWARDS = {
    "plain": lambda model, loss, seen: loss().backward(),
    "two passes": lambda model, loss, seen: (loss() + 3 * loss()).backward(),
    "penalty": lambda model, loss, seen: (loss() + model.layers[1].weight.cos().sum()).backward(),
    "grad": lambda model, loss, seen: seen.extend(torch.autograd.grad(loss(), model.parameters())),
    "inputs": lambda model, loss, seen: loss().backward(inputs=[model.layers[1].weight]),
    "tensor hook": with_tensor_hook,
    "accumulation hook": with_accumulation_hook,
    "accumulator hook": with_accumulator_hook,
    "last operation": with_weight_in_the_last_operation,
    "twice": twice,
}


@pytest.mark.parametrize("backward", BACKWARDS)
def test_gradients_accumulated_inside_a_graph_are_the_same_to_all_who_look(device, backward):
    def run(with_ferry):
        model, seen = build(device, Wide), []
        x = torch.randn(256, 512, device=device, requires_grad=True)
        compiled = torch.compile(model, backend=QuickCompiler())
        if with_ferry:
            ferry.attach(compiled, **ZERO_BUDGET)
        with torch._functorch.config.patch(donated_buffer=False):
            for how in ("plain", "plain", backward, "plain"):
                BACKWARDS[how](model, lambda: compiled(x).square().sum(), seen)
        return [*seen, x.grad, *(weight.grad for weight in model.parameters())]

    assert_same_bits(run(with_ferry=True), run(with_ferry=False))


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class TakesAWeight(Wide):
    def forward(self, x, other):
        return super().forward(x) @ other


def test_an_input_at_a_weight_s_address_gets_its_own_gradient(device):
    def run(with_ferry):
        model = build(device, TakesAWeight)
        x = torch.randn(256, 512, device=device)
        alias = model.layers[1].weight.detach().requires_grad_()
        compiled = torch.compile(model, backend=QuickCompiler())
        if with_ferry:
            ferry.attach(compiled, **ZERO_BUDGET)
        for _ in range(3):
            compiled(x, Negated.apply(alias)).square().sum().backward()
        return [alias.grad, *(weight.grad for weight in model.parameters())]

    assert_same_bits(run(with_ferry=True), run(with_ferry=False))


def accumulated_in_graph(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    additions = [event for event in profile.events() if event.name == "aten::add_"]
    return sum(event.cpu_parent.name == "ferry::accumulate" for event in additions)


def test_a_hook_on_one_weight_sees_no_other_s_gradient_early(device):
    model, x = build(device, Wide), torch.randn(256, 512, device=device)
    compiled = torch.compile(model, backend=QuickCompiler())
    ferry.attach(compiled, **ZERO_BUDGET)
    compiled(x).sum().backward()
    assert accumulated_in_graph(lambda: compiled(x).sum().backward()) > 0
    model.layers[0].bias.register_post_accumulate_grad_hook(lambda _: None)
    assert accumulated_in_graph(lambda: compiled(x).sum().backward()) == 0


@pytest.mark.parametrize("backend", [QuickCompiler(), "inductor"], ids=["quick", "inductor"])
def test_a_whole_model_s_gradients_never_exist_twice(device, backend):
    model, x = build(device, Wide), torch.randn(256, 512, device=device, requires_grad=True)
    compiled = torch.compile(model, backend=backend)
    ferry.attach(compiled, **ZERO_BUDGET)
    compiled(x).sum().backward()
    once = [layer.weight.grad.clone() for layer in model.layers]
    assert accumulated_in_graph(lambda: compiled(x).sum().backward()) == len([x, *model.layers])
    assert_same_bits([layer.weight.grad for layer in model.layers], [2 * g for g in once])
