"""What `Runtime.batches` makes of each kind of container and leaf."""

import array
import collections
import dataclasses
import io
import types

import pytest
import torch
from helpers import assert_same_bits, delay

import ferry


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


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
            "extra": collections.UserDict(eye=torch.eye(2)),
        }

    batches = list(rt.batches(map(make, range(8)), ahead))
    assert len(batches) == 8
    for i, batch in enumerate(batches):
        want = make(i)
        actual = [batch["pair"].left, *batch["pair"].right, batch["sample"].image]
        assert_same_bits(actual, [want["pair"].left, *want["pair"].right, want["sample"].image])
        assert {tensor.device for tensor in [*actual, batch["extra"]["eye"]]} == {rt.device}
        assert batch["sample"].image.is_contiguous(memory_format=torch.channels_last)
        assert batch["sample"].name == f"n{i}"
    torch.save(batches[-1], io.BytesIO())


def test_plain_containers_keep_their_types_and_tensors_their_layouts(rt):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [image, torch.randn(3, 4).t(), torch.randn(6)[::2], torch.zeros(0), torch.tensor(1)]
    given = {"x": (tensors, "a"), 7: [None, True, 1.5, b"b", {}, ()]}
    (batch,) = rt.batches([given])
    assert (list(batch), type(batch["x"]), batch["x"][1]) == (["x", 7], tuple, "a")
    assert batch[7] == given[7]
    assert batch[7] is not given[7]
    assert_same_bits(batch["x"][0], tensors)
    assert [x.stride() for x in batch["x"][0]] == [torch.empty_like(x).stride() for x in tensors]


def test_a_batch_that_contains_itself_is_an_error(rt):
    batch = [torch.ones(1)]
    batch.append(batch)
    with pytest.raises(RecursionError):
        next(rt.batches([batch]))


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
    with pytest.raises(ferry.InvalidArgumentError, match="SimpleNamespace"):
        next(rt.batches([types.SimpleNamespace(x=[graph.edges])]))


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


class Scaled(list):
    def __init__(self, first, second, scale=1.0):
        super().__init__([first, second])
        self.scale = scale


class Frozen(collections.abc.Sequence):
    def __init__(self, items):
        self.items = tuple(items)

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


class FrozenPair(Frozen):
    def __init__(self, first, second):
        super().__init__((first, second))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda items: Scaled(*items, scale=0.5), Scaled),
        (lambda items: collections.deque(items, maxlen=5), collections.deque),
        (collections.UserList, collections.UserList),
        (Frozen, Frozen),
        (lambda items: FrozenPair(*items), list),
        (lambda items: types.MappingProxyType(dict(enumerate(items))), types.MappingProxyType),
        (lambda items: collections.defaultdict(list, enumerate(items)), collections.defaultdict),
    ],
)
def test_containers_come_back_as_pin_memory_gives_them(rt, make, kind):
    tensor = torch.arange(3)
    given = make([tensor, "a"])
    (batch,) = rt.batches([given])
    assert type(batch) is kind
    assert given[0] is tensor
    assert batch[0] is not tensor
    assert (batch[0].device, batch[0].tolist(), batch[1]) == (rt.device, [0, 1, 2], "a")
    for name in ("scale", "maxlen", "default_factory"):
        assert getattr(batch, name, None) == getattr(given, name, None)


def test_a_source_may_reuse_what_stays_on_the_host(rt):
    batch = {"names": [""], "ids": array.array("i", [0]), "span": range(3)}

    def source():
        for i in range(4):
            batch["names"][0], batch["ids"][0] = str(i), i
            yield batch

    seen = [(each["names"][0], each["ids"][0], each["span"]) for each in rt.batches(source())]
    assert seen == [(str(i), i, range(3)) for i in range(4)]


def test_views_of_every_kind_arrive_with_their_values(rt):
    matrix = torch.randn(6, 8, dtype=torch.complex64)
    views = [matrix.t(), matrix[2:, 1::3], matrix[:0], matrix[3, 3], matrix[4:], matrix.conj()]
    views += [matrix.conj().imag, matrix[:1].expand(3, 8), matrix[:, :1], matrix[None, 2, None]]
    assert_same_bits(next(rt.batches([views])), views)


class Image(torch.Tensor):
    pass


class Graph:
    def __init__(self, nodes):
        self.store = types.SimpleNamespace(nodes=nodes)

    def to(self, device):
        return Graph(self.store.nodes.to(device))


def test_a_subclass_keeps_its_type_and_attributes_or_moves_itself(rt):
    class Doubling(torch.Tensor):
        def to(self, device):
            return self.as_subclass(torch.Tensor).to(device) * 2

    image = torch.arange(3).as_subclass(Image)
    image.format = "xyxy"
    moved, doubled = next(rt.batches([[image, torch.arange(3).as_subclass(Doubling)]]))
    assert (type(moved), moved.format, moved.device) == (Image, "xyxy", rt.device)
    assert (moved.tolist(), doubled.tolist()) == ([0, 1, 2], [0, 2, 4])


def test_gradients_reach_a_tensor_that_requires_them(rt):
    leaf = torch.ones(3, requires_grad=True)
    (next(rt.batches([leaf])) * 2).sum().backward()
    assert leaf.grad.tolist() == [2, 2, 2]


def packed(values, _):
    return torch.nn.utils.rnn.PackedSequence(values, torch.tensor([len(values)]))


def sparse(values, _):
    indices = torch.arange(len(values), device=values.device)[None]
    return torch.sparse_coo_tensor(indices, values, is_coalesced=True, check_invariants=True)


def jagged(values, _):
    offsets = torch.tensor([0, len(values)]).to(values.device)
    return torch.nested.nested_tensor_from_jagged(values[:, None], offsets)


# How to make a leaf that shows a tensor's memory, and how to read its values.
LEAVES = {
    "plain": (lambda values, _: values, lambda leaf: leaf),
    "subclass": (lambda values, _: values.as_subclass(Image), lambda leaf: leaf),
    "requires_grad": (lambda values, _: values.detach().requires_grad_(), torch.Tensor.detach),
    "packed": (packed, lambda leaf: leaf.data),
    "sparse": (sparse, torch.Tensor._values),
    "jagged": (jagged, lambda leaf: leaf.values()),
    "object": (lambda values, _: Graph(values), lambda leaf: leaf.store.nodes),
    "on the device": (lambda values, device: values.to(device), lambda leaf: leaf),
    "sparse on the device": (
        lambda values, device: sparse(values.to(device), device),
        torch.Tensor._values,
    ),
    "jagged on the device": (
        lambda values, device: jagged(values.to(device), device),
        lambda leaf: leaf.values(),
    ),
    "object on the device": (
        lambda values, device: Graph(values.to(device)),
        lambda leaf: leaf.store.nodes,
    ),
}
NO_SIM = pytest.mark.no_sim("sim has no sparse tensors")
KINDS = [pytest.param(kind, marks=[NO_SIM] if "sparse" in kind else []) for kind in LEAVES]


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_may_reuse_the_memory_of_any_leaf(rt, kind):
    make, read = LEAVES[kind]
    reused = torch.zeros(50, device=rt.device if "device" in kind else "cpu")
    source = (make(reused.fill_(i), rt.device) for i in range(6))
    seen = [read(leaf).clone() for leaf in rt.batches(source, ahead=2)]
    assert [values.unique().tolist() for values in seen] == [[i] for i in range(6)]


BORROWED = [
    pytest.param(kind, marks=[NO_SIM] if "sparse" in kind else [])
    for kind in LEAVES
    if kind not in ("plain", "subclass", "packed", "on the device")
]


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("kind", BORROWED)
def test_a_leaf_that_moves_itself_is_refused_once_if_a_step_overwrites_it(rt, kind, first, ahead):
    make, read = LEAVES[kind]
    reused = torch.zeros(50, device=rt.device if "device" in kind else "cpu")
    own = range(first, 8, 2)

    def load(i):
        return make(reused.fill_(i), rt.device) if i in own else torch.tensor([i])

    batches, seen = rt.batches(map(load, range(8)), ahead), []
    for i in range(8):
        if i == first > 0:
            with pytest.raises(ferry.InvalidArgumentError, match="ahead=0"):
                next(batches)
        else:
            seen += (read(next(batches)) if i in own else next(batches)).unique().tolist()
        reused.data.fill_(-1)
    assert seen == [i for i in range(8) if not i == first > 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda store: setattr(store, "nodes", torch.zeros(3)),
        lambda store: setattr(store, "label", 2),
        lambda store: store.array.fill(2),
        lambda store: store.ids.append(2),
    ],
)
def test_any_change_to_an_object_that_was_taken_early_is_refused(rt, change):
    graph = Graph(torch.ones(3))
    vars(graph.store).update(label=1, array=torch.ones(2).numpy(), ids=bytearray(1), owner=graph)
    batches = rt.batches([torch.ones(1), graph])
    next(batches)
    change(graph.store)
    with pytest.raises(ferry.InvalidArgumentError, match="ahead=0"):
        next(batches)


def test_an_early_leaf_that_is_too_deep_to_check_is_named(rt):
    graph = Graph(torch.ones(3))
    graph.store.history = [[[[[[[1]]]]]]]
    with pytest.warns(UserWarning, match="list too many references deep"):
        list(rt.batches([torch.ones(1), graph]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_leaf_that_was_taken_early_and_left_alone_is_accepted(rt, kind):
    make, read = LEAVES[kind]
    values = torch.tensor([1, float("nan")])
    _, leaf = rt.batches([torch.ones(1), make(values, rt.device)])
    assert_same_bits([read(leaf).flatten()], [values])


@pytest.mark.streams
def test_a_copy_that_is_still_filling_an_early_leaf_is_no_change(rt):
    def source():
        yield torch.ones(1)
        host, origin = torch.zeros(3).pin_memory(), torch.ones(3, device=rt.device)
        delay(rt.device)
        yield Graph(host.copy_(origin, non_blocking=True))

    _, graph = rt.batches(source())
    assert graph.store.nodes.tolist() == [1, 1, 1]


@pytest.mark.streams
@pytest.mark.parametrize("size", [50, 1 << 17])
@pytest.mark.parametrize("kind", KINDS)
def test_any_leaf_is_safe_on_a_consumer_that_changes_streams(rt, kind, size):
    make, read = LEAVES[kind]
    streams, seen = [torch.Stream(rt.device), torch.Stream(rt.device)], []

    def source():
        # After a plain batch the next one is taken early, on the other stream.
        for i in range(12):
            values = torch.full((size,), float(i))
            yield make(values, rt.device) if i % 3 else values

    batches = rt.batches(source())
    for i in range(12):
        with streams[i % 2]:
            leaf = next(batches)
            delay(rt.device, 3 * (i % 3))
            seen.append((read(leaf) if i % 3 else leaf).clone())
            del leaf
        with streams[(i + 1) % 2]:
            torch.full((size,), -1.0, device=rt.device)
    for stream in streams:
        stream.synchronize()
    assert [values.unique().tolist() for values in seen] == [[i] for i in range(12)]
