"""Batches to the device."""

import collections
import dataclasses
import gc
import io
import types
import weakref

import pytest
import torch
from helpers import assert_same_bits, delay

import ferry

FIELDS = [ferry.Field("tokens", torch.int32, 64), ferry.Field("weights", torch.bfloat16, 8)]


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def test_more_batches_than_slots_arrive_intact_behind_a_stalled_stream(rt):
    staging, tokens = rt.staging(FIELDS, slots=2), torch.zeros(4, 16, dtype=torch.int32)
    delay(rt.device)
    batches = [staging.upload({"tokens": tokens.fill_(i)}) for i in range(10)]
    for i, batch in enumerate(batches):
        assert list(batch) == ["tokens"]
        assert (batch["tokens"].device, batch["tokens"].shape) == (rt.device, (4, 16))
        assert batch["tokens"].eq(i).all()
    assert rt.stats()["loader"]["batches"] == 10


def test_strided_empty_and_scalar_fields(rt):
    staging = rt.staging(FIELDS)
    matrix = torch.arange(48, dtype=torch.int32).view(6, 8)
    for tokens in (matrix.t(), matrix[2:, 1::3], matrix[:0], matrix[3, 3]):
        assert_same_bits([staging.upload({"tokens": tokens})["tokens"]], [tokens])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"weights": torch.ones(9, dtype=torch.bfloat16)}, '"weights".* 9 .* 8'),
        ({"weights": torch.ones(2)}, '"weights".*float32'),
        ({"labels": torch.ones(2)}, '"labels".*tokens, weights'),
    ],
)
def test_a_bad_field_is_named_and_costs_no_slot(rt, batch, message):
    staging, tokens = rt.staging(FIELDS, slots=1), torch.ones(3, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        staging.upload({"tokens": tokens, **batch})
    assert staging.upload({"tokens": tokens})["tokens"].tolist() == [1, 1, 1]


def test_fixed_addresses_are_overwritten_after_their_readers(rt):
    staging = rt.staging(FIELDS)
    fixed, seen = torch.zeros(64, dtype=torch.int32, device=rt.device), []
    for i in range(4):
        tokens = torch.full((64,), i, dtype=torch.int32)
        batch = staging.upload({"tokens": tokens}, into={"tokens": fixed})
        assert batch["tokens"].data_ptr() == fixed.data_ptr()
        delay(rt.device, 5)
        seen.append(fixed.clone())
    assert [tensor.unique().tolist() for tensor in seen] == [[0], [1], [2], [3]]


def test_overwriting_a_saved_fixed_address_raises_in_backward(rt):
    fixed = torch.ones(8, dtype=torch.bfloat16, device=rt.device)
    loss = (torch.ones_like(fixed, requires_grad=True) * fixed).sum()
    rt.staging(FIELDS).upload({"weights": fixed.cpu() * 2}, into={"weights": fixed})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_fields_come_from_the_config(device):
    field = {"name": "x", "dtype": torch.int64, "max_elements": 4}
    staging = ferry.Runtime({"loader": {"fields": [field]}}, device).staging()
    assert staging.fields == (("x", torch.int64, 4),)
    assert staging.upload({"x": torch.arange(3)})["x"].tolist() == [0, 1, 2]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    name: str


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_batches_keep_their_structure_while_it_changes(rt, ahead):
    def make(i):
        image = torch.full((2, 3, 4, 1 + i), i).to(memory_format=torch.channels_last)
        return {
            "pair": Pair(torch.arange(10 * i), [torch.ones(i, dtype=torch.bool)] * (i % 3)),
            "sample": Sample(image, f"n{i}"),
            "extra": collections.UserDict(sparse=torch.eye(2).to_sparse()),
        }

    batches = list(rt.batches(map(make, range(8)), ahead))
    assert len(batches) == 8
    for i, batch in enumerate(batches):
        want = make(i)
        actual = [batch["pair"].left, *batch["pair"].right, batch["sample"].image]
        assert_same_bits(actual, [want["pair"].left, *want["pair"].right, want["sample"].image])
        assert {tensor.device for tensor in [*actual, batch["extra"]["sparse"]]} == {rt.device}
        assert batch["sample"].image.is_contiguous(memory_format=torch.channels_last)
        assert batch["sample"].name == f"n{i}"
    torch.save(batches[-1], io.BytesIO())


def test_batches_are_intact_for_a_slow_consumer_and_a_source_that_reuses_its_tensor(rt):
    reused, sums = torch.zeros(1 << 21), []
    for batch in rt.batches(reused.fill_(i) for i in range(12)):
        delay(rt.device, 5)
        sums.append(batch.double().mean())
    assert torch.stack(sums).tolist() == list(range(12))


def test_a_loop_that_ends_early_leaves_no_upload_over_reused_memory(rt):
    for _ in range(3):
        delay(rt.device)
        next(rt.batches([torch.ones(1 << 23)] * 3, ahead=2))
        reused = [torch.zeros(1 << 23, device=rt.device) for _ in range(3)]
        torch.get_device_module(rt.device).synchronize()
        assert not any(tensor.any() for tensor in reused)
        del reused


@pytest.mark.gpu
def test_batches_follow_a_consumer_that_changes_streams(rt):
    batches, means = rt.batches(torch.full((1 << 22,), float(i)) for i in range(8)), []
    for stream in [torch.cuda.Stream(), torch.cuda.current_stream()] * 4:
        with torch.cuda.stream(stream):
            batch = next(batches)
            delay(rt.device, 5)
            means.append(batch.double().mean())
    torch.cuda.synchronize()
    assert torch.stack(means).tolist() == list(range(8))


def test_a_forked_child_keeps_the_uploads_that_it_inherited(rt, monkeypatch):
    class Note:
        pass

    batches = rt.batches(([torch.ones(2), Note()] for _ in range(3)), ahead=1)
    next(batches)
    gc.collect()
    (note,) = [weakref.ref(item) for item in gc.get_objects() if type(item) is Note]
    monkeypatch.setattr("os.getpid", lambda: -1)
    del batches
    monkeypatch.undo()
    gc.collect()
    assert note() is not None


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(rt):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 3)])
    (batch,) = rt.batches([packed])
    assert batch.batch_sizes is packed.batch_sizes
    assert batch.data is not packed.data
    assert batch.data.device == rt.device


def test_a_batch_of_another_class_moves_itself_or_is_refused(rt):
    class Graph:
        def __init__(self, edges):
            self.edges = edges

        def to(self, device):
            return Graph(self.edges.to(device, copy=True))

    graph, note = Graph(torch.arange(3)), types.SimpleNamespace(name="a")
    alone, (nested, same) = rt.batches([graph, (graph, note)])
    assert same is note
    for moved in (alone, nested):
        assert moved is not graph
        assert (moved.edges.device, moved.edges.tolist()) == (rt.device, [0, 1, 2])
    for stuck in (types.SimpleNamespace(x=[graph.edges]), collections.deque([graph.edges])):
        with pytest.raises(ferry.InvalidArgumentError, match=type(stuck).__name__):
            next(rt.batches([stuck]))


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class SlottedWrapper(Wrapper):
    __slots__ = ("inner",)


class Attributes(dict):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Wrapper, Wrapper),
        (lambda inner: Wrapper(Wrapper(inner)), Wrapper),
        (SlottedWrapper, dict),
        (Attributes, Attributes),
    ],
)
def test_the_callers_mapping_is_left_as_it_was(rt, make, kind):
    tensor = torch.arange(3)
    given = make({"x": tensor, "name": "a"})
    (batch,) = rt.batches([given])
    assert given["x"] is tensor
    assert type(batch) is kind
    assert batch["x"] is not tensor
    assert getattr(batch, "x", batch["x"]) is batch["x"]
    assert (batch["x"].device, batch["x"].tolist(), batch["name"]) == (rt.device, [0, 1, 2], "a")


def test_batches_with_very_many_tensors(rt):
    (batch,) = rt.batches([[torch.tensor(i) for i in range(1500)]])
    assert torch.stack(batch).tolist() == list(range(1500))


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
