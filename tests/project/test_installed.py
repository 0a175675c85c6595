"""The installed library and the manual's code, from a user's side. They share one C++ build."""

import re
import sys
from pathlib import Path

import pytest
import torch

import consumer_build
import halfwatch
from consumer_build import shell
from manual import PAGES, Reader, blocks
from manual_setups import SETUPS


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    package = shell(sys.executable, "-m", "halfwatch", "--cmake-dir").splitlines()[-1]
    return consumer_build.build(tmp_path_factory.mktemp("user"), f"-Dhalfwatch_DIR={package}")


def test_a_users_project(built):
    consumer_build.check(built)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_works_as_written(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names = SETUPS.get(page, dict)()
    Reader(names, lambda: request.getfixturevalue("built")).follow(blocks(page))


def test_an_aotinductor_package_without_probes(built):
    class Projection(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x * 2).relu()

    model = Projection(8, 8).half()
    torch.nn.init.ones_(model.weight)
    for name, module in (("package", model), ("pointwise", torch.nn.ReLU())):
        program = torch.export.export(module, (torch.ones(4, 8).half(),))
        torch._inductor.aoti_compile_and_package(program, package_path=str(built / f"{name}.pt2"))
    shell(built / "app_tests", "--gtest_filter=Aoti.*:-*MustFail", cwd=built)
    failure = shell(built / "app_tests", "--gtest_filter=Aoti.MustFail", cwd=built, status=1)
    assert "build it with halfwatch.compile_package" in failure


def test_only_what_the_headers_declare_is_exported():
    package = Path(halfwatch.__file__).parent
    headers = "".join(header.read_text() for header in package.glob("include/halfwatch/**/*.h"))
    table = shell(
        "nm", "-DC", "--defined-only", "--format=just-symbols", package / "lib/libhalfwatch.so"
    )
    assert len(table.splitlines()) > 50
    # Packages, and the library that `halfwatch exec` preloads, look these up by name.
    for symbol in set(table.splitlines()) - {"halfwatch_probe", "halfwatch_watch_process"}:
        if symbol.startswith("std::thread::_M_start_thread("):  # by which a watch follows threads
            continue
        name = re.match(r"(?:[a-z ]+ for )?halfwatch::([\w:~]+)", symbol)
        assert name, symbol
        assert all(part in headers for part in name[1].split("::")), symbol
