import gc
import io
import signal
import struct
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import ferry


def write_llmc(path, tokens):
    header = np.zeros(256, dtype=np.int32)
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype=np.uint16).tobytes())
    return path


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


@pytest.fixture
def counting(tmp_path):
    return write_llmc(tmp_path / "train.bin", range(1001))


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i2", "<u4", ">i4", "<i8", "<u8"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_what_numpy_writes(tmp_path, dtype, version):
    with (tmp_path / "t.npy").open("wb") as file:
        np.lib.format.write_array(file, np.arange(100, dtype=dtype), version)
    source = ferry.TokenSource(tmp_path / "t.npy")
    assert len(source) == 100
    assert source.read(3, 97).tolist() == list(range(3, 100))


def test_describes_shards_and_names_bad_files(tmp_path, counting):
    np.array([7, 8, 9], dtype=np.int32).tofile(tmp_path / "m.bin")
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 4, 2, 3, 1, 2, 0, 4, 0, 1, 2)
    (tmp_path / "m.idx").write_bytes(index)
    source = ferry.TokenSource([tmp_path / "m", str(tmp_path / "tr*")], vocab_size=10)
    assert source.shards == (
        (str(tmp_path / "m.bin"), "megatron", torch.int32, 3),
        (str(counting), "llmc", torch.uint16, 1001),
    )
    assert source.read(1, 4).tolist() == [8, 9, 0, 1]
    with pytest.raises(ValueError, match=r"train\.bin: token 10 is 10"):
        source.read(0, 20)
    with pytest.raises(ValueError, match="there are 1004"):
        source.read(0, 2**60)
    with pytest.raises(FileNotFoundError, match="absent"):
        ferry.TokenSource(tmp_path / "absent")
    with pytest.raises(ValueError, match="header of llmc"):
        ferry.TokenSource(counting, "raw16")


@pytest.mark.parametrize("prefetch", [0, None])
def test_yields_one_ranks_batches_until_the_last_epoch(rt, counting, prefetch):
    size = ferry.BatchSize(100, 25)
    loader = ferry.TokenLoader(
        rt, counting, size, rank=1, world_size=2, epochs=2, prefetch=prefetch
    )
    batches = list(loader)
    assert [(b.index, b.epoch) for b in batches] == [(i, i // 5) for i in range(10)]
    for batch in batches:
        expected = (torch.arange(100) + batch.index % 5 * 200 + 100).view(4, 25)
        assert batch.inputs.device == rt.device
        assert torch.equal(batch.inputs.cpu(), expected.int())
        assert torch.equal(batch.targets.cpu(), expected + 1)
        assert torch.equal(batch.host["targets"], expected + 1)
    assert loader.stats()["tokens"] == 1000
    assert rt.stats()["loader"]["batches"] == 10


def test_aligns_documents_and_derives_fields(rt, tmp_path):
    path = write_llmc(tmp_path / "d.bin", [9, 0, 1, 2, 3, 4, 0, 5, 0, 6, 7, 8])
    staging = rt.staging([*ferry.token_fields(16, 5), ferry.Field("ngram_ids", torch.int32, 32)])
    loader = ferry.TokenLoader(
        rt,
        path,
        ferry.BatchSize(6, 3),
        rule="document_aligned",
        bos_token=0,
        staging=staging,
        derive=lambda host, index: {"ngram_ids": host["inputs"].repeat(2) + index},
    )
    next(loader)
    batch = next(loader)
    assert batch.inputs.tolist() == [0, 1, 2, 0, 5, 0]
    assert batch.cum_seqlens.tolist() == [0, 3, 5, 6, 6]
    assert batch["ngram_ids"].tolist() == [1, 2, 3, 1, 6, 1] * 2


def test_a_hooks_exception_reaches_the_trainer_and_loses_no_batch(rt, counting):
    faults = [KeyError("n-gram")]

    def derive(_, index):
        if index == 1 and faults:
            raise faults.pop()
        return {"inputs": torch.zeros(10)} if index == 2 else {}

    with ferry.TokenLoader(rt, counting, 10, derive=derive) as loader:
        next(loader)
        with pytest.raises(ferry.Error, match="batch 1") as raised:
            next(loader)
        assert isinstance(raised.value.__cause__, KeyError)
        assert next(loader).inputs[0] == 10
        with pytest.raises(ferry.Error, match=r"is torch\.float32"):
            next(loader)
    with pytest.raises(ferry.Error, match="closed"):
        next(loader)


def test_resumes_from_a_checkpoint_after_a_change_of_batch_size(rt, counting):
    staging = rt.staging(ferry.token_fields(64))
    loader = ferry.TokenLoader(rt, counting, 16, shuffle_seed=1, staging=staging)
    next(loader)
    loader.set_batch_size(48)
    next(loader)
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    cursor = loader.cursor()
    expected = [next(loader).inputs.tolist() for _ in range(30)]

    resumed = ferry.TokenLoader(rt, counting, 8, shuffle_seed=1, staging=staging, cursor=cursor)
    assert resumed.batch_size.tokens == 48
    assert [next(resumed).inputs.tolist() for _ in range(30)] == expected
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert next(resumed).inputs.tolist() == expected[0]
    with pytest.raises(ferry.Error, match="world size 1"):
        ferry.TokenLoader(rt, counting, 48, shuffle_seed=1, rank=0, world_size=2, cursor=cursor)
    with pytest.raises(ferry.Error, match="cursor"):
        resumed.seek(cursor[:-5])


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (0, {}, "batch size is 0"),
        (-1, {}, "negative"),
        (8, {"rule": "documents"}, "document_aligned"),
        (8, {"epochs": 0}, "epochs is 0"),
        (8, {"shuffle_seed": -1}, "shuffle_seed cannot be -1"),
        (8, {"bos_token": 0}, "cum_seqlens_rows"),
        (8, {"rank": 2, "world_size": 2}, "rank is 2"),
        (8, {"world_size": 4}, "both rank and world_size"),
        (8, {"rank": 0}, "both rank and world_size"),
    ],
)
def test_refuses_bad_options(rt, counting, size, options, cause):
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        ferry.TokenLoader(rt, counting, size, **options)


def test_a_launched_process_does_not_guess_its_rank(rt, counting, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ferry.InvalidArgumentError, match="init_process_group first"):
        ferry.TokenLoader(rt, counting, 8)
    assert next(ferry.TokenLoader(rt, counting, 8, rank=1, world_size=4)).inputs[0] == 8


def test_feeds_fixed_addresses(rt, counting):
    fixed = torch.zeros(10, dtype=torch.int32, device=rt.device)
    loader = ferry.TokenLoader(rt, counting, 10)
    seen = []
    for _ in range(20):
        assert loader.next(into={"inputs": fixed}).inputs.data_ptr() == fixed.data_ptr()
        seen.append(fixed.clone())
    assert torch.cat(seen).tolist() == list(range(200))

    loss = (torch.ones(10, device=rt.device, requires_grad=True) * fixed).sum()
    loader.next(into={"inputs": fixed})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_fills_a_slot_in_place(rt):
    staging = rt.staging(ferry.token_fields(8), slots=1)
    with staging.acquire() as unsent, pytest.raises(ValueError, match="has 9 elements"):
        unsent.resize("inputs", 9)
    slot = staging.acquire()
    torch.arange(8, out=slot.resize("targets", 8))
    host = slot.resize("targets", (2, 3))
    with pytest.raises(ValueError, match="destination"):
        slot.submit(into={"targets": torch.zeros(6, device=rt.device)})
    batch = slot.submit()
    staging.upload({"targets": torch.zeros(8, dtype=torch.int64)})
    assert list(batch) == ["targets"]
    assert batch["targets"].tolist() == host.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ferry.Error, match="submitted"):
        slot.submit()


def test_dropping_a_loader_frees_its_hook(rt, counting):
    def derive(*_):
        return {}

    alive = weakref.ref(derive)
    next(ferry.TokenLoader(rt, counting, 10, derive=derive))
    del derive
    gc.collect()
    assert alive() is None


def test_ctrl_c_interrupts_a_wait_for_a_batch(rt, counting):
    release = threading.Event()

    def derive(*_):
        release.wait()
        return {}

    with ferry.TokenLoader(rt, counting, 10, derive=derive) as loader:
        timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            timer.start()
            with pytest.raises(KeyboardInterrupt):
                next(loader)
        finally:
            signal.signal(signal.SIGINT, previous)
            release.set()
        assert next(loader).index == 0


def test_a_program_may_end_while_its_hook_runs(counting):
    program = f"""
import time, ferry
hook = lambda *_: time.sleep(0.05) or {{}}
loader = ferry.TokenLoader(ferry.Runtime(), {str(counting)!r}, 10, prefetch=50, derive=hook)
print(next(loader).index)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120) == b"0\n"


def test_a_loader_may_be_collected_inside_its_hook_as_the_program_ends(counting):
    program = f"""
import gc, threading, time, ferry
gc.disable()
dropped, collected = threading.Event(), threading.Event()
def hook(*_):
    dropped.wait()
    gc.collect()
    collected.set()
    time.sleep(0.3)
    print("returned")
    return {{}}
cycle = [ferry.TokenLoader(ferry.Runtime(), {str(counting)!r}, 10, prefetch=1, derive=hook)]
cycle.append(cycle)
del cycle
dropped.set()
collected.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120) == b"returned\n"


@pytest.mark.gpu
def test_a_graph_is_captured_beside_the_loader_and_replayed_on_its_batches(rt, counting):
    loader = ferry.TokenLoader(rt, counting, 10, prefetch=64, derive=lambda *_: {})
    readback = rt.readback(lag=2)
    fixed = torch.zeros(10, dtype=torch.int32, device=rt.device)
    fixed.sum()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loader.seek(loader.cursor())
        with pytest.raises(ferry.Error, match="CUDA graph"):
            next(loader)
        total = fixed.sum()
    results = []
    for _ in range(50):
        loader.next(into={"inputs": fixed})
        graph.replay()
        results += readback.step(total)
    results += readback.flush()
    assert [r.values.item() for r in results] == [100 * i + 45 for i in range(50)]
