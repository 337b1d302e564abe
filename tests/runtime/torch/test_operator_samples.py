"""Automatic recompute gives plain PyTorch's gradients on PyTorch's own operator samples.

By default each operator gets its first samples. FERRY_SAMPLES=all runs every one.
"""

import contextlib
import importlib
import itertools
import os
import sys
import types
import unittest
import warnings

import pytest
import torch
from helpers import bits, deterministic, runtime, saved_stats
from torch.utils import _pytree

pytestmark = pytest.mark.no_sim("PyTorch has no samples for it")

SAMPLES = None if os.environ.get("FERRY_SAMPLES") == "all" else 2
PARTS = 8


def operators():
    # PyTorch's test helpers derive a class from this package, and the samples do not use it.
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    return importlib.import_module("torch.testing._internal.common_methods_invocations").op_db


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def gradients(op, sample, context):
    """Passes the inputs and results through other operations, so that chains run through it."""
    values, layout = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = [value for value in values if is_differentiable(value)]
    torch.manual_seed(0)
    with context():
        values = [value.clone() if isinstance(value, torch.Tensor) else value for value in values]
        first, arguments, keywords = _pytree.tree_unflatten(values, layout)
        results = filter(is_differentiable, _pytree.tree_leaves(op(first, *arguments, **keywords)))
        loss = sum((result.to_dense() * 2).sin().abs().sum() for result in results)
        del values, first, arguments, keywords, results
    found = torch.autograd.grad(loss, leaves, allow_unused=True)
    return [None if gradient is None else bits(gradient.to_dense()).tolist() for gradient in found]


def differs_without_atomics(op, sample, rt):
    """On a GPU, three runs of a kernel that adds atomically may agree by chance."""
    with deterministic():
        try:
            expected = gradients(op, sample, contextlib.nullcontext)
        except RuntimeError as error:
            if "deterministic" not in str(error):
                raise
            return False
        return any(gradients(op, sample, rt.saved_tensors) != expected for _ in "ab")


@pytest.mark.parametrize("part", range(PARTS))
def test_gradients_at_a_budget_of_zero(device, part):
    warnings.simplefilter("ignore")
    wrong, compared, recomputed = [], 0, 0
    for op in operators()[part::PARTS]:
        if torch.float32 not in op.supported_backward_dtypes(device.type):
            continue
        rt = runtime(device, 0, recompute="AUTO")
        samples = op.sample_inputs(device, torch.float32, requires_grad=True)
        for index, sample in enumerate(itertools.islice(samples, SAMPLES)):
            try:
                expected, *again = (gradients(op, sample, contextlib.nullcontext) for _ in "abc")
            except Exception:
                continue  # Plain PyTorch cannot differentiate it here.
            if again != [expected] * 2:
                continue  # It is not deterministic.
            compared += 1
            # The second run can rely on the proofs of the first.
            differs = any(gradients(op, sample, rt.saved_tensors) != expected for _ in "ab")
            if differs and (device.type == "cpu" or differs_without_atomics(op, sample, rt)):
                wrong.append(f"{op.full_name}, sample {index}")
        recomputed += saved_stats(rt)["recomputed_bytes"] > 0
    assert wrong == []
    assert compared > 50
    assert recomputed > 20
