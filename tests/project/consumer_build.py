"""Builds tests/project/consumer, with the manual's C++ and CMake, outside the checkout."""

import re
import shutil
import subprocess

from manual import ROOT, snippets


def shell(*command, cwd=None, status=0, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def as_test(block):
    """Its includes, and a test whose body is the rest, with the page's line numbers."""
    include = re.compile(r"^#include .*", re.MULTILINE)
    return "\n".join(
        [
            *include.findall(block.code),
            f"TEST_F(Manual, {block.name}) {{",
            f'#line {block.line} "{ROOT / block.page}"',
            include.sub("", block.code) + "}\n",
        ]
    )


def build(folder, *definitions):
    """Returns the build folder, with `app` and `app_tests` in it."""
    source = shutil.copytree(ROOT / "tests/project/consumer", folder / "consumer")
    (source / "manual.inc").write_text("".join(map(as_test, snippets("cpp"))))
    (source / "manual.cmake").write_text("".join(block.code for block in snippets("cmake")))
    shell("cmake", "-S", source, "-B", folder / "build", *definitions)
    shell("cmake", "--build", folder / "build", "-j2")
    return folder / "build"


def check(built):
    assert "fp16 overflow in aten::pow" in shell(built / "app")
    shell(built / "app_tests", "--gtest_filter=Installed.Passes")
    assert "overflow in aten::pow" in shell(
        built / "app_tests", "--gtest_filter=Installed.MustFail", status=1
    )
