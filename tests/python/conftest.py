import contextlib

import pytest

import halfwatch


def pytest_addoption(parser):
    parser.addoption("--all-ops", action="store_true", help="run every OpInfo pair, not a slice")


@contextlib.contextmanager
def delayed(batch):
    halfwatch._C.delay_scans(batch)
    try:
        yield
    finally:
        halfwatch._C.delay_scans(0)


@pytest.fixture(params=["at_once", "late", "late_without_operands"])
def timing(request):
    """Options for a watch whose statistics come at once, or as late as a GPU's."""
    with delayed(0 if request.param == "at_once" else 3):
        yield {"replay_bytes": 0} if request.param == "late_without_operands" else {}
