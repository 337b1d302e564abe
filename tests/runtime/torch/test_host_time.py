"""The reports say where the training thread's time went. Only sleeps set the times compared."""

import ctypes
import re
import time
from pathlib import Path

import pytest
import torch
from helpers import runtime
from torch import nn

import ferry


def host(rt):
    return {entry["cause"]: entry for entry in rt.stats()["timing"]["host"]}


def test_each_feature_is_counted_under_its_own_cause_and_only_once(device):
    rt = runtime(device, 0)
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    readback = rt.readback()
    with rt.stream_weights(list(model)):
        for x in rt.batches([torch.randn(512, 512)] * 3):
            with rt.saved_tensors():
                loss = model(x).sin().sum()
            loss.backward()
            readback.step({"loss": loss})
    causes = host(rt)
    for cause in ("batches", "weights", "pack", "unpack", "readback"):
        assert causes[cause]["calls"] >= 3, cause
        assert causes[cause]["work_ns"] > 0, cause
    timing = rt.stats()["timing"]
    inside = timing["host_work_ns"] + timing["host_device_wait_ns"] + timing["data_wait_ns"]
    assert inside <= timing["elapsed_ns"]


def test_a_slow_source_is_named_in_the_summary_and_the_advice(device):
    def source():
        for _ in range(12):
            time.sleep(0.05)
            yield torch.ones(4)

    rt = ferry.Runtime(device=device)
    time.sleep(1)
    assert len(list(rt.batches(source()))) == 12
    stats = rt.stats()
    assert stats["recent"]["elapsed_ns"] <= stats["timing"]["elapsed_ns"] - 1e9
    starved = float(re.search(r"loader starved ([\d.]+)%", rt.summary())[1])
    assert starved > 100 * stats["timing"]["data_wait_ns"] / stats["timing"]["elapsed_ns"]
    assert any("source of batches" in line for line in rt.advice())


def test_a_recompute_function_is_not_charged_to_unpacking(device):
    @ferry.recompute
    def slow(x):
        time.sleep(0.05)
        return x.tanh()

    rt = runtime(device, 0)
    x = torch.randn(1 << 20, device=device, requires_grad=True)
    with rt.saved_tensors():
        loss = slow(x * 2).sin().sum()
    loss.backward()
    assert host(rt)["recompute"]["work_ns"] >= 0.05e9


def test_a_scope_ends_with_an_exception(device):
    class Slow:
        def to(self, device):
            time.sleep(0.01)
            raise OSError("disk")

    rt = ferry.Runtime(device=device)
    with pytest.raises(OSError, match="disk"):
        next(rt.batches([Slow()]))
    before = host(rt)["batches"]
    assert before["work_ns"] >= 0.01e9
    rt.readback().step({"loss": torch.ones((), device=device)})
    assert host(rt)["readback"]["work_ns"] > 0
    assert host(rt)["batches"] == before


@pytest.mark.no_sim("it loads the package's own library")
def test_the_c_api_refuses_an_unknown_cause():
    library = ctypes.CDLL(str(Path(ferry.__file__).with_name("lib") / "libferry.so"))
    library.FerryHostScopeBegin.restype = ctypes.c_void_p
    library.FerryErrorMessage.restype = ctypes.c_char_p
    scope = ctypes.c_void_p()
    error = ctypes.c_void_p(library.FerryHostScopeBegin(None, 10, ctypes.byref(scope)))
    assert b"10 is not a FerryHostWork" in library.FerryErrorMessage(error)
    library.FerryErrorDestroy(error)
