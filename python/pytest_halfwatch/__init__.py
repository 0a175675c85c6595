"""The `halfwatch` marker for pytest. Apart from the package, so that pytest need not load torch."""

from collections.abc import Generator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "halfwatch(**options): fail the test unless a watch around its body is ok"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("halfwatch")
    if marker is None:
        return (yield)
    from halfwatch._watch.watch import DiscoveringWatch

    watch = DiscoveringWatch(*marker.args, **marker.kwargs)
    with watch:
        try:
            yield
            failure = None
        except Exception as error:
            failure = error
    if failure is not None:
        item.add_report_section("call", "halfwatch", str(watch.report))
        raise failure
    if not watch.report.ok:
        pytest.fail(str(watch.report), pytrace=False)
