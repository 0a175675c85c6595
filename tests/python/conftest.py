import pytest

from modes import delayed, without_shortcuts


def pytest_addoption(parser):
    parser.addoption("--all-ops", action="store_true", help="run every OpInfo pair, not a slice")
    parser.addoption("--real-models", action="store_true", help="package pretrained models")


@pytest.fixture(params=["at_once", "late", "without_shortcuts"])
def mode(request):
    """Statistics come at once or as late as a GPU's, or every suspect op is replayed whole."""
    with {"at_once": delayed(0), "late": delayed(3), "without_shortcuts": without_shortcuts()}[
        request.param
    ]:
        yield request.param
