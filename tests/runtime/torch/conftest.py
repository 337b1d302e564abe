"""One run tests one device: that of --device, or else the GPU if there is one, or else the CPU.

`sim` needs a process of its own, because PyTorch has only one accelerator at a time.
"""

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


@pytest.fixture(scope="session", autouse=True)
def default_device(device):
    """Makes the device under test the one that Ferry takes when it is given none."""
    from ferry import _runtime
    from ferry.compat import _runtimes

    resolve = _runtime.resolve_device
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "sim" or (device.type == "cpu" and torch.cuda.is_available()):
            for module in (_runtime, _runtimes):
                patch.setattr(
                    module, "resolve_device", lambda d: resolve(device if d is None else d)
                )
        yield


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
