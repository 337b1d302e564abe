"""Updates during backward give the resident run's bits, or an error."""

import copy

import pytest
from helpers import assert_same_bits, current_stream, new_stream, on_stream
from optimizer_jobs import BLOCK_BYTES, Job, clip
from torch import optim
from torch.utils.checkpoint import checkpoint

import ferry


def start(device, passes=0):
    job = Job(device)
    job.model.to(device)
    if passes:
        job.rt = ferry.Runtime(device=device)
        job.rt.offload_optimizer(job.optimizer, update_in_backward=passes)
    return job


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("passes", [1, 3])
def test_the_bits_are_those_of_the_resident_run(device, passes, set_to_none):
    def run(job):
        scheduler = optim.lr_scheduler.ExponentialLR(job.optimizer, 0.8)
        # An epoch's last step may have fewer passes.
        for count in (passes, passes, 1, passes):
            job.train(1, count, set_to_none=set_to_none)
            scheduler.step()
        return job.tensors()

    assert_same_bits(run(start(device, passes)), run(start(device)))


def test_the_step_itself_moves_nothing_back(device):
    job = start(device, 1)
    job.train(2)
    before = job.rt.stats()["transfer"]["download"]["bulk_bytes"]
    job.backward()
    during = job.rt.stats()["transfer"]["download"]["bulk_bytes"]
    job.optimizer.step()
    assert job.rt.stats()["transfer"]["download"]["bulk_bytes"] == during > before


def test_the_rest_of_backward_reads_the_old_weights(device):
    def run(job):
        last, stem = job.model.layers[-1].up.weight, job.model.stem
        forward = stem.forward
        stem.forward = lambda x: checkpoint(
            lambda x: (forward(x) @ last.detach()).sin(), x, use_reentrant=False
        )
        job.train(3)
        return job.tensors()

    assert_same_bits(run(start(device, 1)), run(start(device)))


def on_a_side_stream(job):
    main, side = current_stream(job.device), new_stream(job.device)
    for _ in range(4):
        side.wait_stream(main)
        with on_stream(job.device, side):
            job.backward()
        main.wait_stream(side)
        job.optimizer.step()
        job.optimizer.zero_grad(set_to_none=False)


def with_a_weight_left_out(job):
    job.train(2)
    weights = job.optimizer.param_groups[0]["params"]
    left_out = weights.pop(4)
    job.train(2)
    weights.insert(4, left_out)


def with_a_new_optimizer(job):
    job.train(2)
    job.earlier, job.optimizer = job.optimizer, optim.AdamW(job.weights)
    if hasattr(job, "rt"):
        job.rt.offload_optimizer(job.optimizer, update_in_backward=1)
    job.train(3)


@pytest.mark.parametrize("loop", [on_a_side_stream, with_a_weight_left_out, with_a_new_optimizer])
def test_other_loops_keep_their_bits(device, loop):
    jobs = start(device, 1), start(device)
    for job in jobs:
        loop(job)
    assert_same_bits(*(job.tensors() for job in jobs))


def decay(job):
    job.model.layers[3].up.weight.data.mul_(0.5)


MISTAKES = {
    "clipping": (clip, "no clipping"),
    "another pass": (lambda job: job.backward(), "so many backward passes"),
    "learning rate": (lambda job: job.optimizer.param_groups[0].update(lr=1.0), "learning rate"),
    "weight": (decay, "a weight has been changed"),
    "zero_grad": (lambda job: job.optimizer.zero_grad(), "a gradient has been reset"),
    "new state": (lambda job: setattr(job.optimizer, "state", {}), "has updated some"),
    "state_dict": (lambda job: job.optimizer.state_dict(), r"call optimizer.step\(\) first"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_would_change_the_step_raises_and_a_checkpoint_recovers(device, name):
    mistake, message = MISTAKES[name]
    job, plain = start(device, 1), start(device)
    job.train(2)
    saved = copy.deepcopy((job.model.state_dict(), job.optimizer.state_dict()))
    with pytest.raises(ferry.Error, match=message):
        job.train(1, between=mistake)
    job.model.load_state_dict(saved[0])
    job.optimizer.load_state_dict(saved[1])
    job.optimizer.zero_grad()
    job.passes = 2
    job.train(2)
    plain.train(4)
    assert_same_bits(job.tensors(), plain.tensors())


def test_bad_arguments_are_refused(device):
    job, rt = Job(device), ferry.Runtime(device=device)
    rt.stream_weights(job.model.layers, 2 * BLOCK_BYTES, model=job.model)
    with pytest.raises(ferry.InvalidArgumentError, match="is streamed"):
        rt.offload_optimizer(job.optimizer, update_in_backward=1)
    with pytest.raises(ferry.InvalidArgumentError, match="number of backward passes"):
        rt.offload_optimizer(job.optimizer, update_in_backward=-1)
