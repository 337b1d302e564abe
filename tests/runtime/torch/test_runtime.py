"""Configs, statistics and the installed package."""

import copy
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ROOT, python_command, run, saved_stats

import ferry

TEXT = 'readback { lag: 3 }  # {"a comment"}'
DICT = {"readback": {"lag": 3}}
PACKAGE = Path(ferry.__file__).parent


def test_every_form_of_config(device, tmp_path):
    text, as_json = tmp_path / "my config.txtpb", tmp_path / "c.json"
    text.write_text("\ufeff" + TEXT + "\r\n")
    as_json.write_text(json.dumps(DICT))
    for config in (TEXT, "\ufeff" + TEXT, json.dumps(DICT), DICT, text, str(text), str(as_json)):
        assert ferry.Runtime(config, device).readback().lag == 3
    for empty in ("", " \n", "# nothing", {}, b"", None):
        assert ferry.Runtime(empty, device).readback().lag == 1


def test_a_size_in_a_dict_may_be_a_number(device):
    rt = ferry.Runtime({"pinned_pool": {"limit": 8 << 30}}, device)
    assert rt.stats()["pinned_pool"]["limit_bytes"] == 8 << 30


def test_bad_configs_and_devices_are_named(device):
    with pytest.raises(ValueError, match="device_budget"):
        ferry.Runtime('saved_tensors { device_budgte: "1GB" }', device)
    with pytest.raises(ValueError, match="device_budget"):
        ferry.Runtime('device_budget:"1GB"', device)
    with pytest.raises(FileNotFoundError, match=r"missing\.txtpb"):
        ferry.Runtime("configs/missing.txtpb", device)
    with pytest.raises(ValueError, match="meta"):
        ferry.Runtime(device="meta")
    with pytest.raises(ferry.Error, match="cuda:99"):
        ferry.Runtime(device="cuda:99")


def test_a_zero_byte_does_not_cut_a_name_or_a_path_short(device, tmp_path):
    rt = ferry.Runtime({"trace": {"path": tmp_path / "trace.json"}}, device)
    kept = tmp_path / "kept"
    kept.write_text("# unchanged")
    rt.buffers.allocate("a", 1, torch.int32)
    staging = rt.staging([ferry.Field("a", torch.int32, 1)])
    one = torch.ones(1, dtype=torch.int32)
    path, name = f"{kept}\0.json", "a\0b"
    for call in (
        lambda: ferry.Runtime(path, device),
        lambda: rt.write_trace(path),
        lambda: rt.write_profile(path),
        lambda: rt.load_safetensors(path),
        lambda: rt.scope(name).__enter__(),
        lambda: rt.staging([ferry.Field(name, torch.int32, 1)]),
        lambda: staging.upload({"a": one}, into={name: one.to(device)}),
        lambda: rt.buffers.allocate(name, 1, torch.int32),
        lambda: rt.buffers.get(name),
        lambda: rt.buffers.remove(name),
        lambda: rt.buffers.get_tensor([1], torch.int32, name),
    ):
        with pytest.raises(ferry.InvalidArgumentError, match="zero byte after"):
            call()
    assert kept.read_text() == "# unchanged"


def test_statistics_traces_and_profiles(device, tmp_path):
    config = {"saved_tensors": {"device_budget": "0"}, "trace": {"path": tmp_path / "trace.json"}}
    rt = ferry.Runtime(config)
    assert rt.device == device
    assert saved_stats(rt)["offloaded_bytes"] == 0
    x = torch.randn(1 << 18, device=device, requires_grad=True)
    for _ in range(3):
        with rt.saved_tensors():
            loss = (x * 2).sin().sin().sum()
        loss.backward()
    assert saved_stats(rt)["offloaded_bytes"] == 6 << 20
    assert rt.summary()
    assert all(isinstance(line, str) for line in rt.advice())

    rt.write_profile(tmp_path / "profile")
    rt.write_trace()
    assert (tmp_path / "profile").stat().st_size > 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    rt.reset_peaks()
    assert saved_stats(rt)["peak_live_bytes"] == 0
    pinned = rt.stats()["pinned_pool"]["reserved_bytes"]
    rt.trim()
    assert rt.stats()["pinned_pool"]["reserved_bytes"] < pinned


def test_the_package_is_installed_typed_and_outside_the_checkout():
    assert not PACKAGE.is_relative_to(ROOT)
    assert (PACKAGE / "py.typed").exists()
    stub = (PACKAGE / "_C.pyi").read_text()
    declared = set(re.findall(r"^(?:class|def) (\w+)", stub, re.MULTILINE))
    assert declared == {name for name in dir(ferry._C) if not name.startswith("_")}


def test_another_pytorch_gives_a_clear_import_error():
    source = """
        import torch
        torch.__version__ = "9.9.9"
        try:
            import ferry
        except ImportError as error:
            print(error)
    """
    message = run(python_command(source))
    assert f"built for PyTorch {torch.__version__}, but this is PyTorch 9.9.9" in message
    assert "pip install" in message


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
def test_the_library_exports_only_the_c_abi_and_needs_only_what_is_packaged():
    def objdump(flag, library):
        return subprocess.check_output(["objdump", flag, library], text=True)

    library = PACKAGE / "lib/libferry.so"
    symbols = re.findall(r"^[0-9a-f]{16} .*$", objdump("-T", library), re.MULTILINE)
    exported = {line.split()[-1] for line in symbols if "*UND*" not in line}
    headers = "".join(
        path.read_text()
        for path in (ROOT / "runtime/c_api").glob("*.h")
        if not path.name.endswith("handles.h")
    )
    assert exported - {"FERRY_1"} == set(re.findall(r"^\w[\w *]* (Ferry\w+)\(", headers, re.M))

    system = r"lib(c|dl|m|pthread|rt|z|gcc_s|stdc\+\+)\.so|ld-linux"
    for packaged in library.parent.iterdir():
        listing = objdump("-p", packaged)
        for needed in re.findall(r"NEEDED\s+(\S+)", listing):
            assert re.match(system, needed) or (library.parent / needed).exists(), needed
        # Those of Ubuntu 22.04 and Debian 12, which PyTorch's wheels load first.
        assert all(int(minor) <= 30 for minor in re.findall(r"GLIBCXX_3\.4\.(\d+)", listing))
        assert all(int(minor) <= 13 for minor in re.findall(r"CXXABI_1\.3\.(\d+)", listing))


def test_a_module_that_holds_a_runtime_can_be_copied(device):
    module = torch.nn.Linear(2, 2)
    module.runtime = ferry.Runtime(device=device)
    assert copy.deepcopy(module).runtime is module.runtime
