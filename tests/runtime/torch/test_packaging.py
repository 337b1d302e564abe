"""What pip builds and installs beside the library."""

import importlib.metadata
import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ROOT, python_command, run

import ferry

CUDA_12 = "sm_50 sm_52 sm_60 sm_61 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120"
CUDA_13 = "sm_75\nsm_80\nsm_86\nsm_89\nsm_90\nsm_100\nsm_110\nsm_103\nsm_120\nsm_121\n"


@pytest.mark.parametrize(
    ("pytorch", "toolkit", "chosen"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", CUDA_13, [75, 80, 90, 100, 120]),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", CUDA_12, [50, 60, 70, 80, 90]),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", CUDA_13, [75, 80, 90]),
        ("sm_90a sm_100f sm_121", CUDA_12, [90, 100, 120]),
        ("sm_86 sm_130", CUDA_13, [86]),
        ("sm_61", CUDA_13, []),
    ],
)
def test_the_build_covers_pytorchs_cards(pytorch, toolkit, chosen):
    choose = runpy.run_path(str(ROOT / "runtime/torch/architectures.py"))["choose"]
    assert choose(pytorch, toolkit) == chosen


def ferryctl(*arguments):
    """Runs the command as pip's script does, and fails if that imports PyTorch."""
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name="ferryctl")
    source = f"""
        import sys
        sys.modules["torch"] = None
        from {entry.module} import {entry.attr}
        {entry.attr}()
    """
    return subprocess.run([*python_command(source), *arguments], capture_output=True, text=True)


@pytest.mark.no_sim
def test_ferryctl_plans_from_a_profile(device, tmp_path):
    rt = ferry.Runtime({"trace": {"profile_path": tmp_path / "profile.pb"}}, device)
    x = torch.randn(1 << 18, device=device, requires_grad=True)
    for _ in range(3):
        with rt.saved_tensors():
            loss = (x * 2).sin().sin().sum()
        loss.backward()
    rt.write_profile()
    result = ferryctl("plan", tmp_path / "profile.pb", "--budgets=0", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert int(json.loads(result.stdout)["needed_bytes"]) == 2 << 20


def test_ferryctl_keeps_its_exit_statuses(tmp_path):
    assert ferryctl("plan", tmp_path / "missing").returncode == 1
    assert ferryctl("no_such_command").returncode == 2


def test_ferryctl_uses_only_the_packages_own_abseil_and_protobuf():
    folder = Path(ferry.__file__).with_name("lib")
    listing = run(["ldd", folder / "packaged_ferryctl"])
    found = re.findall(r"lib(?:absl|protobuf|utf8)\S+ => (\S+)", listing)
    assert {Path(path).parent for path in found} == {folder}


@pytest.mark.no_sim
def test_generated_proto_modules_import_beside_the_package(tmp_path):
    folder = tmp_path / "ferry/runtime/proto"
    folder.mkdir(parents=True)
    (folder / "config_pb2.py").write_text("NAME = 'generated'")
    source = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import ferry.runtime.proto.config_pb2 as config, ferry
        print(config.NAME, ferry.Runtime.__name__)
    """
    assert run(python_command(source)) == "generated Runtime\n"


@pytest.mark.no_sim
def test_importing_ferry_imports_no_framework():
    source = """
        import sys, ferry, ferry.integrations
        print([name for name in ("accelerate", "lightning", "transformers") if name in sys.modules])
    """
    assert run(python_command(source)) == "[]\n"
