"""One run tests one device: that of --device, or else the GPU if there is one, or else the CPU.

`sim` needs a process of its own, because PyTorch has only one accelerator at a time.
"""

import os

# Deterministic cuBLAS needs it before its first use.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import pytest
import torch

# For each marker, the devices on which its tests run.
MARKERS = {
    "gpu": ("needs a GPU", {"cuda"}),
    "streams": ("needs streams and pinned memory: a GPU or sim", {"cuda", "sim"}),
    "sim": ("needs sim", {"sim"}),
    "no_sim": ("does not apply to sim", {"cpu", "cuda"}),
}


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=["cpu", "sim", "cuda"], default=default)


def pytest_configure(config):
    for name, (meaning, _) in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("device") == "sim":
        import sim  # noqa: F401


def pytest_runtest_setup(item):
    for name, (meaning, devices) in MARKERS.items():
        marker = item.get_closest_marker(name)
        if marker and item.config.getoption("device") not in devices:
            pytest.skip(marker.args[0] if marker.args else meaning)


@pytest.fixture(scope="session")
def device(pytestconfig):
    name = pytestconfig.getoption("device")
    return torch.device("cpu") if name == "cpu" else torch.device(name, 0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def free_of_races(device):
    """Fails a test for a race that it swallowed, or that a destructor could not raise."""
    yield
    if device.type == "sim":
        torch.sim.synchronize()
        if races := torch.sim.take_races():
            pytest.fail("\n".join(races), pytrace=False)
