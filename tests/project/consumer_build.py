"""Builds tests/project/consumer, with the README's snippets, outside the checkout."""

import shutil
import subprocess

from manual import ROOT, blocks


def shell(*command, cwd=None, status=0, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def snippets(language):
    return [code for kind, code in blocks("README.md") if kind == language]


def build(folder, *definitions):
    """Returns the build folder, with `app` and `app_tests` in it."""
    source = shutil.copytree(ROOT / "tests/project/consumer", folder / "consumer")
    (use,) = snippets("cpp")
    body = [line for line in use.splitlines() if not line.startswith("#include")]
    (source / "app.inc").write_text("\n".join(line for line in body if "EXPECT_" not in line))
    (source / "app_tests.inc").write_text("\n".join(line for line in body if "EXPECT_" in line))
    (source / "readme.cmake").write_text(*snippets("cmake"))
    shell("cmake", "-S", source, "-B", folder / "build", *definitions)
    shell("cmake", "--build", folder / "build", "-j2")
    return folder / "build"


def check(built):
    assert "fp16 overflow in aten::pow" in shell(built / "app")
    shell(built / "app_tests", "--gtest_filter=Readme.Passes")
    assert "overflow in aten::pow" in shell(
        built / "app_tests", "--gtest_filter=Readme.MustFail", status=1
    )
