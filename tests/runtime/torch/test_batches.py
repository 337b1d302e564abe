"""`Runtime.batches` as a loop sees it: epochs, reused buffers, errors and interrupts."""

import collections
import contextlib
import gc
import itertools
import sys
import threading
import time
import weakref

import pytest
import torch
from helpers import delay, python_command, run, synchronize
from torch.utils.data import DataLoader

import ferry

# Elements of a tensor that is copied on the consumer's stream, and of one that is sent beside it.
SIZES = [16, 1 << 17]


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def numbers(batches):
    """The one value that each batch is filled with."""
    return [batch.unique().item() for batch in batches]


def host_zeros(rt, size, pinned):
    if pinned and rt.device.type == "cpu":
        pytest.skip("pinned memory needs a device")
    return torch.zeros(size).pin_memory() if pinned else torch.zeros(size)


def test_each_loop_is_a_new_epoch_of_the_source(rt):
    loader = DataLoader(torch.arange(4), 1)
    batches = rt.batches(loader)
    assert (len(batches), batches.dataset is loader.dataset) == (4, True)
    for _ in range(2):
        assert numbers(itertools.islice(batches, 2)) == [0, 1]
        assert numbers(batches) == [0, 1, 2, 3]
    assert list(map(numbers, zip(batches, batches, strict=True))) == [[i, i] for i in range(4)]


def test_an_epoch_starts_no_earlier_than_its_loop(rt):
    data = torch.arange(8)
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    batches = rt.batches(DataLoader(data, 1, sampler=sampler))
    for epoch in (3, 4):
        sampler.set_epoch(epoch)
        assert numbers(batches) == list(sampler)


def test_it_has_a_length_and_is_iterable_only_if_its_source_is(rt):
    batches = rt.batches(iter([]))
    assert batches
    with pytest.raises(TypeError, match="len"):
        len(batches)
    with pytest.raises(TypeError, match="not iterable"):
        rt.batches(3)


def test_a_loop_goes_on_where_next_left_off(rt):
    batches = rt.batches(torch.arange(5))
    assert numbers([next(batches), batches.send(None)]) == [0, 1]
    assert numbers(itertools.islice(batches, 1)) == [2]
    assert numbers(batches) == [3, 4]
    assert next(batches, None) is None
    assert numbers(batches) == [0, 1, 2, 3, 4]


def test_leaving_a_loop_over_an_iterator_loses_no_batch(rt):
    batches = rt.batches(iter(torch.arange(5)), ahead=2)
    assert [numbers(itertools.islice(batches, 2)) for _ in range(4)] == [[0, 1], [2, 3], [4], []]


def test_close_lets_go_of_the_source(rt):
    source = (torch.ones(1 << 17) for _ in itertools.count())
    batches, alive = rt.batches(source), weakref.ref(source)
    del source
    with contextlib.closing(batches):
        next(batches)
    assert alive() is None
    assert (next(batches, None), list(batches)) == (None, [])


@pytest.mark.parametrize("ahead", [0, 1, 3])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("step_writes", [None, "tracked", "data", "numpy"])
def test_a_source_and_the_step_may_overwrite_a_buffer(rt, ahead, pinned, size, step_writes):
    reused, seen = host_zeros(rt, size, pinned), []
    for batch in rt.batches((reused.fill_(i)[1:] for i in range(8)), ahead):
        if step_writes == "numpy":
            reused.numpy().fill(-1)
        elif step_writes:
            (reused.data if step_writes == "data" else reused).fill_(-1)
        delay(rt.device, 2)
        seen.append(batch.clone())
    assert numbers(seen) == list(range(8))


def test_a_source_and_the_step_may_overwrite_memory_that_pytorch_does_not_own(rt):
    memory = bytearray(1 << 22)

    def source():
        for i in range(8):
            memory[:] = bytes([i]) * len(memory)
            yield torch.frombuffer(memory, dtype=torch.uint8)

    seen = []
    for batch in rt.batches(source()):
        memory[-1] = 255
        seen.append(batch)
    assert [batch.cpu().max().item() for batch in seen] == list(range(8))


def test_the_step_may_overwrite_an_inference_tensor(rt):
    with torch.inference_mode():
        reused, seen = torch.zeros(1 << 20), []
        for i, batch in enumerate(rt.batches(reused.fill_(i) for i in range(6))):
            if i > 1:
                reused.fill_(-1)
            seen.append(batch)
        assert numbers(seen) == list(range(6))


def test_a_late_write_to_the_next_batch_is_refused_and_one_beside_it_is_not(rt):
    rows = torch.arange(6.0)[:, None].repeat(1, 1 << 17)
    batches = rt.batches(rows[i] for i in range(6))
    assert numbers([next(batches), next(batches)]) == [0, 1]
    rows[0] = -1
    assert numbers(batches) == [2, 3, 4, 5]

    small = torch.arange(6.0)
    batches = rt.batches(small[i] for i in range(6))
    assert numbers([next(batches), next(batches)]) == [0, 1]
    synchronize(rt.device)
    small[2] = -1
    with pytest.raises(ferry.InvalidArgumentError, match="ahead=0"):
        next(batches)
    assert numbers(batches) == [3, 4, 5]


WRITES = {
    "tracked": lambda tensor: tensor.fill_(-1),
    "data": lambda tensor: tensor.data[1:].fill_(-1),
    "numpy": lambda tensor: tensor.numpy().fill(-1),
    "storage": lambda tensor: tensor.untyped_storage().fill_(255),
    "on the storage": lambda tensor: torch.empty(0).set_(tensor.untyped_storage()).fill_(-1),
}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("write", WRITES)
def test_a_late_write_of_any_kind_is_refused_however_soon_it_comes(rt, pinned, size, write):
    reused = host_zeros(rt, size, pinned)
    batches = rt.batches(reused.fill_(i)[1:] for i in range(7))
    seen = [next(batches), next(batches)]
    delay(rt.device, 5)
    seen.append(next(batches))
    WRITES[write](reused)
    with pytest.raises(ferry.InvalidArgumentError, match="ahead=0"):
        next(batches)
    for batch in batches:
        WRITES[write](reused)
        seen.append(batch)
    assert numbers(seen) == [0, 1, 2, 4, 5, 6]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [16, 1 << 22])
@pytest.mark.parametrize("alias", ["data", "numpy", "the batch is the alias"])
def test_a_late_write_through_an_older_alias_does_not_reach_the_batch(rt, pinned, size, alias):
    reused, seen = host_zeros(rt, size, pinned), []
    other = {"data": lambda: reused.data, "numpy": reused.numpy}.get(alias, lambda: reused)()

    def source():
        for i in range(6):
            delay(rt.device, 2)
            yield reused.fill_(i).data if other is reused else reused.fill_(i)

    for i, batch in enumerate(rt.batches(source())):
        if i > 1:
            other[-1] = -1
        seen.append(batch)
    assert numbers(seen) == list(range(6))


@pytest.mark.sim
def test_a_step_that_only_reads_its_source_does_not_wait_for_the_upload(rt):
    rows = torch.arange(6.0)[:, None].repeat(1, 1 << 18).pin_memory()
    batches = rt.batches(rows[i] for i in range(6))
    next(batches), next(batches)
    synchronize(rt.device)
    before = torch.sim.forced_waits()
    delay(rt.device)
    next(batches)
    assert rows[3].sum() == 3 << 18
    assert torch.sim.forced_waits() == before


@pytest.mark.sim
def test_the_host_runs_ahead_on_small_slices_of_one_pinned_tensor(rt):
    batches = rt.batches(torch.arange(8.0).pin_memory().split(1))
    seen = [next(batches), next(batches)]
    synchronize(rt.device)
    before = torch.sim.forced_waits()
    delay(rt.device)
    seen += [next(batches), next(batches)]
    assert torch.sim.forced_waits() == before
    assert numbers([*seen, *batches]) == list(range(8))


def test_a_sources_tensors_are_ordinary_after_the_loop(rt):
    source = [torch.ones(3) for _ in range(4)]
    keys = torch._C._dispatch_keys(source[0])
    assert numbers(rt.batches(source)) == [1] * 4
    with contextlib.closing(rt.batches(source)) as batches:
        next(batches), next(batches)
    assert all(torch._C._dispatch_keys(tensor) == keys for tensor in source)


@pytest.mark.streams
@pytest.mark.parametrize("size", SIZES)
def test_fresh_pinned_batches_are_sent_as_they_are_and_kept_until_then(rt, size):
    seen = []
    for batch in rt.batches(torch.full((size,), i).pin_memory() for i in range(24)):
        delay(rt.device, 2)
        seen.append(batch)
    assert rt.stats()["pinned_pool"]["peak_live_bytes"] == 0
    assert numbers(seen) == list(range(24))


@pytest.mark.sim
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["fresh pinned", "reused pageable"])
def test_the_host_runs_ahead_of_the_device(rt, size, kind):
    reused = torch.zeros(size)
    make = reused.pin_memory if kind == "fresh pinned" else lambda: reused
    batches, before = rt.batches(make() for _ in range(9)), torch.sim.forced_waits()
    delay(rt.device)
    next(batches), next(batches)
    assert torch.sim.forced_waits() == before


@pytest.mark.streams
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_that_is_still_filling_a_batch_is_awaited(rt, size, step):
    side = torch.Stream(rt.device)

    def source():
        for i in range(4):
            host = host_zeros(rt, size, pinned=True)
            with side:
                origin = torch.full((size,), float(i), device=rt.device)
                delay(rt.device, 5)
                host.copy_(origin, non_blocking=True)
            yield host[::step]

    assert numbers(rt.batches(source())) == list(range(4))


def test_ragged_batches_pin_a_few_times_the_largest(rt):
    memory = torch.zeros(1 << 20, dtype=torch.uint8)
    lengths = torch.empty(60, 32).log_normal_(9, 1.5).clamp(max=len(memory)).long()
    for _ in rt.batches([memory[:length] for length in row] for row in lengths.tolist()):
        delay(rt.device, 1)
    assert 0 < rt.stats()["pinned_pool"]["peak_reserved_bytes"] <= 8 * lengths.sum(1).max()


def test_batches_count_in_the_statistics_during_an_epoch_and_after_it(rt):
    batches = rt.batches(torch.zeros(3, 5))
    next(batches)
    assert rt.stats()["loader"]["batches"] == 2
    assert len(list(batches)) == 2
    loader = rt.stats()["loader"]
    assert (loader["batches"], loader["uploaded_bytes"]) == (3, 60)


def test_time_in_the_source_is_counted_apart_from_ferrys_own(rt):
    def source():
        for i in range(3):
            time.sleep(0.01)
            yield torch.tensor(i)

    assert numbers(rt.batches(source())) == [0, 1, 2]
    timing = rt.stats()["timing"]
    assert timing["data_wait_ns"] >= 30e6
    (host,) = timing["host"]
    assert (host["cause"], host["calls"] >= 3, host["work_ns"] > 0) == ("batches", True, True)


def test_a_loop_that_ends_early_leaves_no_upload_over_reused_memory(rt):
    for _ in range(3):
        delay(rt.device)
        next(rt.batches([torch.ones(1 << 23)] * 3, ahead=2))
        reused = [torch.zeros(1 << 23, device=rt.device) for _ in range(3)]
        synchronize(rt.device)
        assert not any(tensor.any() for tensor in reused)
        del reused


def test_a_failing_source_first_gives_its_good_batches(rt):
    def source():
        yield from torch.arange(3)
        raise OSError("disk")

    seen = []
    with pytest.raises(OSError, match="disk"):
        for batch in rt.batches(source(), ahead=2):
            seen.append(batch.item())
    assert seen == [0, 1, 2]


def test_a_data_loader_with_forked_workers(rt):
    dataset = torch.utils.data.TensorDataset(torch.arange(64).view(32, 2))
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        assert torch.cat([x for (x,) in rt.batches(loader)]).flatten().tolist() == list(range(64))


def received_on(number):
    if number == 2:
        raise OSError("cannot be received")
    return number, threading.current_thread().name


class Message:
    """Tells on which thread it is unpickled."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return received_on, (self.number,)


def forked_loader(dataset, **options):
    return DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", **options)


def receivers():
    return {thread for thread in threading.enumerate() if thread.name == "ferry-receiver"}


@pytest.mark.parametrize("persistent", [False, True])
def test_a_thread_receives_the_workers_batches_and_the_trainers_draws_them(rt, persistent):
    drawn_on, earlier = set(), receivers()

    class Sampler:
        def __iter__(self):
            for i in range(12):
                drawn_on.add(threading.current_thread())
                yield i

    dataset = [(torch.tensor(i), Message(i + 3)) for i in range(12)]
    loader = forked_loader(dataset, sampler=Sampler(), persistent_workers=persistent)
    batches = rt.batches(loader)
    for count in (3, 12, 12):
        seen = [(x.item(), *message) for x, message in itertools.islice(batches, count)]
        assert seen == [(i, i + 3, "ferry-receiver") for i in range(count)]
    assert [x.item() for x, _ in loader] == list(range(12))
    assert drawn_on == {threading.current_thread()}

    threads = receivers() - earlier
    del batches, loader
    for thread in threads:
        thread.join(60)
    assert receivers() <= earlier


def test_an_error_in_receiving_reaches_the_trainer(rt):
    batches = rt.batches(forked_loader([Message(i) for i in range(4)]))
    with pytest.raises(OSError, match="cannot be received"):
        list(batches)


def test_a_source_that_refers_to_its_batches_is_collected(rt):
    class Trainer:
        def source(self):
            while True:
                yield torch.ones(1)

    trainer = Trainer()
    trainer.batches = rt.batches(trainer.source())
    next(trainer.batches)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


def test_an_epoch_is_a_generator_that_its_source_may_close(rt):
    def source():
        yield from torch.arange(3)
        epoch.close()
        yield torch.tensor(3)

    epoch = iter(rt.batches(source(), ahead=0))
    assert isinstance(epoch, collections.abc.Generator)
    assert numbers([epoch.send(None), *epoch]) == [0, 1, 2]
    with pytest.raises(KeyError):
        epoch.throw(KeyError)


def test_threads_share_an_epoch(rt):
    epoch, seen = iter(rt.batches(torch.arange(200))), [[], []]
    threads = [threading.Thread(target=own.extend, args=[epoch]) for own in seen]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(numbers(seen[0] + seen[1])) == list(range(200))


def test_a_loop_goes_on_after_a_bad_batch_as_its_source_does(rt):
    class Stuck:
        def __init__(self):
            self.tensor = torch.ones(1)

    def load(i):
        if i == 1:
            raise OSError("disk")
        return Stuck() if i == 3 else torch.tensor(i)

    batches, seen = rt.batches(map(load, range(5)), ahead=2), []
    for _ in range(5):
        try:
            seen.append(next(batches).item())
        except (OSError, ferry.InvalidArgumentError) as error:
            seen.append(type(error))
    assert seen == [0, OSError, 2, ferry.InvalidArgumentError, 4]


def test_a_batch_that_finds_no_memory_is_kept_for_the_next_call(device):
    rt = ferry.Runtime({"pinned_pool": {"limit": "1MiB"}}, device)
    ring = rt.staging([ferry.Field("all", torch.uint8, 1 << 20)], slots=1)
    batches = rt.batches(torch.arange(3))
    with pytest.raises(ferry.OutOfMemoryError, match=r"pinned_pool\.limit"):
        next(batches)
    del ring
    assert numbers(batches) == [0, 1, 2]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_batch_that_finds_no_memory_keeps_its_values(device, kind, early):
    rt = ferry.Runtime({"pinned_pool": {"limit": "16MiB"}}, device)
    ring = rt.staging([ferry.Field("most", torch.uint8, 14 << 20)], slots=1)
    reused = torch.ones(1 << 20)
    batches = rt.batches([[torch.zeros(1)]] * early + [kind([reused])])
    if early:
        assert numbers(next(batches)) == [0]
    else:
        with pytest.raises(ferry.OutOfMemoryError):
            next(batches)
    assert rt.stats()["loader"]["batches"] == early
    reused.fill_(-1)
    del ring
    batch = next(batches)
    assert (type(batch), batch[0].device, numbers(batch)) == (kind, rt.device, [1])


def interrupt_at(count):
    """A profiler that raises where Python looks for Ctrl-C: as calls begin, and after C calls."""
    events = itertools.count()

    def profile(frame, event, _):
        inside = frame.f_globals["__name__"].startswith("ferry")
        if inside and event in ("call", "c_return") and next(events) == count:
            raise KeyboardInterrupt

    return profile


def test_ctrl_c_at_any_moment_loses_no_batch(rt):
    kinds = itertools.cycle([list, collections.deque, collections.deque])
    source = [next(kinds)([torch.full((size,), i)]) for i, size in enumerate(SIZES * 2)]
    for count in itertools.count():
        batches, seen, interrupted = rt.batches(iter(source)), [], False
        sys.setprofile(interrupt_at(count))
        try:
            seen.extend(batches)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.setprofile(None)
        seen.extend(batches)
        assert [batch[0][-1].item() for batch in seen] == [0, 1, 2, 3], count
        if not interrupted:
            break
    assert count > 50


@pytest.mark.no_sim("it runs a program of its own")
def test_a_program_may_fork_and_exit_while_batches_are_being_copied():
    source = """
        import os
        import ferry, torch

        fresh = lambda: torch.zeros(1 << 25, dtype=torch.uint8).share_memory_()
        rt = ferry.Runtime()
        batches = rt.batches(iter(lambda: [fresh()], None), ahead=2)
        next(batches)
        if (child := os.fork()) == 0:
            batches.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        print(next(batches)[0].numel())
    """
    assert run(python_command(source)) == f"{1 << 25}\n"


@pytest.mark.no_sim("it runs a program of its own")
def test_a_program_may_exit_while_batches_are_being_received():
    source = """
        import ferry, torch

        dataset = [[torch.tensor(i)] + [torch.ones(1) for _ in range(20)] for i in range(50)]
        loader = torch.utils.data.DataLoader(
            dataset, None, num_workers=2, multiprocessing_context="fork"
        )
        batches = ferry.Runtime().batches(loader)
        print(next(batches)[0].item())
    """
    assert run(python_command(source)) == "0\n"
