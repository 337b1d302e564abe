"""Random programs that mix Ferry's features give the bits of plain PyTorch.

FERRY_SEEDS=0-1999 or FERRY_SEEDS=42 chooses the seeds. With FERRY_SHRINK=1 a failure is cut down
to a small program that still fails.
"""

import collections
import gc
import os
import pprint
import re
import traceback

import pytest
import torch
from helpers import bits, deterministic, synchronize
from mixed.program import generate, simpler
from mixed.trainer import Trainer
from torch._functorch import config as functorch_config

FIRST, _, LAST = os.environ.get("FERRY_SEEDS", "0-99").partition("-")

pytestmark = pytest.mark.filterwarnings(
    "ignore:The AccumulateGrad node's stream does not match",
    # Side streams and recent failures leave a captured step with no plan.
    "ignore:.*this CUDA graph",
    "ignore:the model uses gradient checkpointing",
    # An interrupt may land in a finalizer.
    "ignore:(?s).*KeyboardInterrupt:pytest.PytestUnraisableExceptionWarning",
)


@pytest.fixture(autouse=True)
def no_donated_buffers():
    """A compiled graph that has them refuses retain_graph."""
    with functorch_config.patch(donated_buffer=False):
        yield


def races(device):
    synchronize(device)
    return torch.sim.take_races() if device.type == "sim" else []


def run(program, device, with_ferry, least_limit=None):
    trainer = Trainer(program, device, with_ferry, least_limit)
    try:
        with deterministic(), torch.autograd.set_multithreading_enabled(program.backward_threads):
            trainer.run()
        assert not (found := races(device)), found[0]
        assert not torch._C._autograd._top_saved_tensors_default_hooks(True), "hooks are left"
    except Exception as error:
        # A tight limit may be below what a program holds by itself. The refusal names a better one.
        named = re.search(r'least limit that would do is "(.*?)"', str(error))
        if named and program.memory_limit == "tight" and named[1] != least_limit:
            return run(program, device, with_ferry, named[1])
        raise AssertionError(
            f"{'with Ferry' if with_ferry else 'plain PyTorch'}, at {trainer.doing}, "
            f"after interrupts at {trainer.interrupted}: {error}"
        ) from error
    return trainer


def problem_of(program, device):
    try:
        expected, trainer = run(program, device, False).seen, run(program, device, True)
        assert trainer.seen.keys() == expected.keys()
        for name, tensor in expected.items():
            actual = trainer.seen[name]
            assert tensor.isfinite().all(), f"plain PyTorch overflows at {name}"
            same = (actual.dtype, actual.shape) == (tensor.dtype, tensor.shape)
            same = same and torch.equal(bits(actual), bits(tensor))
            assert same, f"{name} differs, after interrupts at {trainer.interrupted}"
    except Exception:
        problem = traceback.format_exc()
    else:
        return None
    # What the failed run leaves behind must not be blamed on the next.
    gc.collect()
    races(device)
    return problem


def shrink(program, problem, device):
    for candidate in simpler(program):
        if found := problem_of(candidate, device):
            return shrink(candidate, found, device)
    return program, problem


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_program(device, seed):
    program = generate(seed)
    if problem := problem_of(program, device):
        if os.environ.get("FERRY_SHRINK"):
            program, problem = shrink(program, problem, device)
        listing = pprint.pformat(program, width=120, compact=True)
        pytest.fail(f"FERRY_SEEDS={seed} on {device}\n{listing}\n{problem}", pytrace=False)


def test_the_programs_reach_every_feature(device):
    totals = collections.Counter()
    for seed in range(25):
        trainer = run(generate(seed), device, with_ferry=True)
        totals["interrupts"] += len(trainer.interrupted)
        stats = trainer.rt.stats()
        totals["replayed operations"] += len(stats["saved_tensors"]["recomputed"])
        totals.update(wait["cause"] for wait in stats["timing"]["waits"])
        for section in ("saved_tensors", "residency"):
            totals.update({k: v for k, v in stats[section].items() if isinstance(v, int)})
    wanted = ["interrupts", "offloaded_bytes", "codec_input_bytes", "recomputed_bytes"]
    wanted += ["fetched_bytes", "written_back_bytes", "replayed operations", "optimizer"]
    assert [name for name in wanted if not totals[name]] == [], totals
