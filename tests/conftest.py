import os
from pathlib import Path

import pytest
import torch

from modes import always_dense, delayed, without_shortcuts

DEVICES = ["cpu", "cuda"]
# For the programs that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("support"))])
)


def pytest_addoption(parser):
    parser.addoption("--all-ops", action="store_true", help="run every OpInfo pair, not a slice")
    parser.addoption("--real-models", action="store_true", help="package pretrained models")
    parser.addoption(
        "--device",
        action="append",
        choices=DEVICES,
        help="where the tests that take a device run; may be repeated (default: cpu)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(device): the test has no meaning on another")
    config.addinivalue_line("markers", "default_device(device): where it runs without --device")


def is_wanted(item):
    device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    if device not in DEVICES:
        return True
    only, default = map(item.get_closest_marker, ("only_on", "default_device"))
    asked = item.config.getoption("device") or (default.args if default else ["cpu"])
    return device in asked and (only is None or device in only.args)


def pytest_collection_modifyitems(items):
    """Unwanted variants are dropped, so that a skip always means a check that did not run."""
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def missing():
    """Call it for what could not be downloaded or installed. CI must have it, and may not skip."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(params=DEVICES)
def device(request):
    """A GPU, or the CPU with statistics as late as a GPU's."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    with delayed(3 if request.param == "cpu" else 0):
        yield request.param


MODES = {
    "at_once": lambda: delayed(0),
    "late": lambda: delayed(3),
    "without_shortcuts": without_shortcuts,
    "dense": always_dense,
}


@pytest.fixture(params=MODES)
def mode(request):
    """Statistics come at once or as late as a GPU's; or each suspect op is replayed whole, or as
    a large one would be."""
    with MODES[request.param]():
        yield request.param
