"""Values to the host."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same_bits, delay

import ferry


@pytest.fixture
def rt(device):
    return ferry.Runtime(device=device)


def test_the_value_is_that_at_staging_time(rt):
    small, large = torch.ones(4, device=rt.device), torch.ones(1 << 22, device=rt.device)
    delay(rt.device)
    future = rt.to_host({"small": small, "large": large})
    small.zero_()
    large.zero_()
    assert all(tensor.is_cpu and tensor.eq(1).all() for tensor in future.wait().values())
    with pytest.raises(ferry.Error):
        future.wait()


def test_a_dict_keeps_its_keys_order_dtypes_and_other_values(rt):
    matrix = torch.randn(6, 8, device=rt.device, requires_grad=True)
    values = {
        "step": 7,
        3: matrix.t()[1::2],
        "empty": matrix[:0],
        ("a", "b"): matrix.sum(),
        "conjugate": torch.complex(matrix, matrix).conj(),
        "rare": matrix.detach().to(torch.float8_e5m2fnuz),
        "host": torch.arange(3),
    }
    result = rt.to_host(values).wait()
    assert list(result) == list(values)
    assert result.pop("step") == values.pop("step")
    assert_same_bits(list(result.values()), list(values.values()))
    assert not any(tensor.requires_grad for tensor in result.values())


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_results_come_in_order_after_the_lag_and_flush_gives_the_rest(device, lag):
    readback = ferry.Runtime({"readback": {"lag": lag}}, device).readback()
    for step in range(6):
        results = readback.step(torch.tensor(step, device=device), tag=100 + step)
        due = [step - lag] if step >= lag else []
        assert [(tag - 100, value.item()) for tag, value in results] == [(i, i) for i in due]
    assert [result.values.item() for result in readback.flush()] == list(range(6 - lag, 6))
    assert readback.wait() is None


def test_a_step_may_stage_nothing_and_a_bad_one_loses_nothing(rt):
    readback = rt.readback(lag=1)
    assert readback.step(None) == []
    assert readback.step(torch.ones((), device=rt.device)) == []
    with pytest.raises(TypeError):
        readback.step([1.5])
    assert [(tag, value.item()) for tag, value in readback.step(None)] == [(1, 1)]


def test_what_is_dropped_unread_is_released(rt):
    class Note:
        pass

    note = Note()
    watch = weakref.ref(note)
    values = {"loss": torch.ones(1, device=rt.device), "note": note}
    delay(rt.device)
    rt.to_host(values)
    rt.readback().step(values)
    del note, values
    gc.collect()
    assert watch() is None


def test_a_result_outlives_its_runtime(device):
    result = ferry.Runtime(device=device).to_host(torch.arange(5, device=device)).wait()
    gc.collect()
    assert result.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.gpu
def test_poll_does_not_block_and_a_timeout_loses_nothing(rt):
    readback, value = rt.readback(), torch.ones(1, device=rt.device)
    readback.step(value)
    readback.flush()
    delay(rt.device, 200)
    readback.step(value)
    assert readback.poll() is None
    with pytest.raises(TimeoutError):
        readback.wait(timeout=0.001)
    assert readback.wait().values.is_pinned()


@pytest.mark.gpu
def test_capture_refuses_a_readback_and_survives(rt):
    value, graph = torch.zeros(1, device=rt.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value += 1
        with pytest.raises(ferry.Error, match="capture"):
            rt.to_host(value)
    graph.replay()
    assert rt.to_host(value).wait().item() == 1
