"""The installed library and the README, from a user's side."""

import re
import shlex
import sys
from pathlib import Path

import numpy
import pytest
import torch

import consumer_build
import halfwatch
import onnx
from commands import PROGRAMS
from consumer_build import shell, snippets
from models import Stack, big
from onnx_graphs import LOUD, QUIET, converted, norm


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    package = shell(sys.executable, "-m", "halfwatch", "--cmake-dir").splitlines()[-1]
    return consumer_build.build(tmp_path_factory.mktemp("user"), f"-Dhalfwatch_DIR={package}")


def test_the_readmes_cpp_and_cmake(built):
    consumer_build.check(built)


def test_the_readmes_python(capsys):
    (code,) = snippets("python")
    exec(code, {"model": Stack().half(), "x": big()})
    assert "layers.0.norm" in capsys.readouterr().out


def test_the_readmes_commands(tmp_path):
    torch.export.save(torch.export.export(Stack(), (big().float(),)), tmp_path / "model.pt2")
    torch.save(big().float(), tmp_path / "x.pt")
    torch.save(big().float() / 2, tmp_path / "y.pt")
    onnx.save(norm(), tmp_path / "model.onnx")
    onnx.save(converted(norm()), tmp_path / "model_fp16.onnx")
    numpy.savez(tmp_path / "x.npz", x=LOUD)
    numpy.savez(tmp_path / "y.npz", x=QUIET)
    (tmp_path / "script.py").write_text("import torch; torch.full((2,), 300.0).half() ** 2")
    (tmp_path / "app").write_text(f"#!/bin/sh\nexec '{PROGRAMS}/test_host' 300 return\n")
    (tmp_path / "app").chmod(0o755)
    programs = {"halfwatch": Path(sys.executable).with_name("halfwatch"), "python": sys.executable}
    lines = [
        shlex.split(line, comments=True) for block in snippets("sh") for line in block.splitlines()
    ]
    ours = [line for line in lines if line[0] in programs]
    assert len(ours) >= 3
    for program, *args in ours:
        status = 0 if args[0] == "repair" else 1
        output = shell(programs[program], *args, cwd=tmp_path, status=status)
        op = "Pow" if args[1].endswith(".onnx") else "aten::pow"
        assert ("aten::mul" if args[0] == "exec" else op) in output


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
