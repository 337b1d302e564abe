"""Exit, Ctrl-C and fork, with Ferry in the middle of its work; and the shipped programs."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import ROOT, python_command, run

import ferry

BUSY = """
        import gc, os, sys, threading
        import ferry, torch

        trace = {"path": os.environ["TRACE"]}
        rt = ferry.Runtime({"saved_tensors": {"device_budget": "1MiB"}, "trace": trace})
        x = torch.randn(1 << 18, device=rt.device, requires_grad=True)
        readback = rt.readback(lag=4)
        batches = rt.batches(iter(lambda: [torch.ones(1 << 18)], None), ahead=2)
        act = ferry.recompute(lambda a: a.tanh())

        def forward():
            with rt.saved_tensors():
                loss = act(x * next(batches)[0]).sin().sin().sin().sum()
            readback.step({"loss": loss, "note": [rt.device]})
            return loss
"""


def test_exit_with_everything_pending_is_clean_and_writes_the_trace(tmp_path):
    source = """
        forward().backward()
        graph, future = forward(), rt.to_host(x)
    """
    result = subprocess.run(
        ["env", f"TRACE={tmp_path}/trace.json", *python_command(BUSY + source)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_ctrl_c_interrupts_a_step_and_training_can_go_on(tmp_path):
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = torch.autograd.grad(forward(), x)[0]
        for _ in range(20):
            try:
                print("training", flush=True)
                while True:
                    forward().backward()
            except KeyboardInterrupt:
                batches = rt.batches(iter(lambda: [torch.ones(1 << 18)], None))
            gc.collect()
            assert torch.equal(torch.autograd.grad(forward(), x)[0], expected)
        print("training", flush=True)
        while True:
            forward().backward()
    """
    command = ["env", f"TRACE={tmp_path}/trace.json", *python_command(BUSY + source)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        interrupts = 0
        for _ in process.stdout:
            interrupts += 1
            time.sleep(0.003 * interrupts)
            process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
        watchdog.cancel()
    assert (interrupts, process.returncode) == (21, -signal.SIGINT), errors


def test_a_forked_worker_may_drop_all_it_inherited_and_is_refused_its_use(tmp_path):
    source = """
        expected = torch.autograd.grad(forward(), x)[0]
        inherited = [forward(), rt.to_host(x), rt.to_host(x).wait(), next(batches)]

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                global rt, readback, batches
                try:
                    readback.wait()
                except ferry.Error as error:
                    inherited.clear()
                    rt = readback = batches = None
                    gc.collect()
                    return str(error)

        for message in torch.utils.data.DataLoader(
            Data(), None, num_workers=2, multiprocessing_context="fork", timeout=60
        ):
            assert "fork" in message, message
        assert not os.path.exists(os.environ["TRACE"])
        assert torch.equal(torch.autograd.grad(inherited[0], x)[0], expected)
        assert torch.equal(inherited[1].wait(), inherited[2])
    """
    run(python_command(BUSY + source), TRACE=str(tmp_path / "trace.json"))


def test_the_package_prefers_its_own_libraries_to_those_where_it_was_built():
    folder = Path(ferry.__file__).with_name("lib").resolve()
    listing = run(["env", "-u", "LD_LIBRARY_PATH", "ldd", folder / "libferry.so"])
    paths = re.findall(r"libabsl\S+ => (.*) \(0x", listing)
    assert {Path(path).parent.resolve() for path in paths} == {folder}


def test_the_example_trains():
    output = run([sys.executable, ROOT / "examples/pytorch/train.py"])
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 4


def test_the_benchmark_measures_checks_and_draws(tmp_path):
    (tmp_path / "peers.py").write_text(
        "import torch\n"
        "def lossy():\n"
        "    hooks = torch.autograd.graph.saved_tensors_hooks\n"
        "    return hooks(lambda t: (t.bfloat16(), t.dtype), lambda p: p[0].to(p[1]))\n"
    )
    exact = [
        "ferry=0.5+lossless+marks",
        "ferry+checkpoint+offload",
        "ferry=0.25+varying",
        "recompute=2",
        "selective=2",
        "save_on_cpu",
        "ferry.compat:BudgetedSavedTensors=0.5",
    ]
    command = [sys.executable, "-m", "saved_tensors_benchmark", *exact, "--peer=peers:lossy"]
    options = ["--workloads=tiny", "--rounds=1", "--warmup=3", "--json=r.json", "--chart=r.png"]
    path = f"{os.environ.get('PYTHONPATH', '')}:{ROOT}/tools/benchmarks"
    result = subprocess.run(
        [*command, *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "GRADIENTS DIFFER" in result.stdout, result.stderr
    (workload,) = json.loads((tmp_path / "r.json").read_text())["workloads"]
    rows = {row["variant"]: row for row in workload["variants"]}
    # It makes strided tensors dense, which on a GPU changes the kernels that backward runs.
    assert rows.pop("save_on_cpu")["time"] > 0
    assert [name for name, row in rows.items() if not row["gradients_equal"]] == ["peers:lossy"]
    varying = rows["ferry=0.25+varying"]
    assert 0 < varying["stats"]["saved_tensors"]["peak_device_bytes"] <= varying["budget_bytes"]
    assert varying["budget_bytes"] == pytest.approx(workload["activation_bytes"] / 4, abs=1)
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
