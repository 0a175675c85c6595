"""Each way to get halfwatch, tried on the committed tree. Slow: `make package-check` runs it."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import consumer_build
from consumer_build import ROOT, shell

MAIN_JOB = "import torch; torch.full((2,), 300.0).half() ** 2"
TORCH = Path(torch.__file__).parent


def environment_with_torch(folder):
    """A new virtual environment that has the torch of this one, and no halfwatch."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        ours = "halfwatch" in entry.name or entry.name.startswith(
            ("pip", "scikit_build", "setuptools")
        )
        if not ours and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


def run_main_job(python, folder):
    (folder / "script.py").write_text(MAIN_JOB)
    assert "overflow in aten::pow" in shell(
        python, "-m", "halfwatch", "script.py", cwd=folder, status=1
    )
    assert "for LibTorch" in shell(python.with_name("halfwatch"), "--version")


def in_a_fresh_clone(folder, *commands):
    """Runs commands of the manual, with `folder` for ~. Returns their Python and their output."""
    python = environment_with_torch(folder / "venv")
    shell("git", "clone", "--quiet", ROOT, folder / "clone")
    # make passes its own settings on, and those name the folders of this checkout.
    env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "VENV")}
    env["PATH"] = f"{python.parent}:{env['PATH']}"
    script = "\n".join(commands).replace("~", str(folder))
    return python, shell("bash", "-ec", script, cwd=folder / "clone", env=env)


def test_the_demo(tmp_path):
    assert "fp16 overflow in aten::pow" in in_a_fresh_clone(tmp_path, "make demo")[1]


def test_cmake_install(tmp_path):
    in_a_fresh_clone(
        tmp_path,
        "cmake -B build",
        "cmake --build build -j2",
        "cmake --install build --prefix ~/.local",
    )
    consumer_build.check(consumer_build.build(tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path}/.local"))
    assert "for LibTorch" in shell(tmp_path / ".local/bin/halfwatch", "--version")


@pytest.mark.parametrize("command", ["pip install .", "pip install '.[onnx,rescale]'"])
def test_pip_install_from_a_checkout(command, tmp_path):
    run_main_job(in_a_fresh_clone(tmp_path, command)[0], tmp_path)


def test_fetchcontent_from_a_git_url_without_cuda(tmp_path):
    definitions = (
        f"-DHALFWATCH_GIT={ROOT.as_uri()}",
        f"-DLibTorch_ROOT={TORCH}",
        "-DHALFWATCH_CUDA=OFF",
    )
    consumer_build.check(consumer_build.build(tmp_path, *definitions))


def test_a_wheel(tmp_path):
    shell(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("halfwatch-*.whl")
    assert not [
        name for name in zipfile.ZipFile(wheel).namelist() if "libtorch" in name or "libc10" in name
    ]
    python = environment_with_torch(tmp_path / "venv")
    shell(python, "-m", "pip", "install", "--no-deps", wheel)
    run_main_job(python, tmp_path)
    package = shell(python, "-m", "halfwatch", "--cmake-dir", cwd=tmp_path).splitlines()[-1]
    consumer_build.check(consumer_build.build(tmp_path, f"-Dhalfwatch_DIR={package}"))


def test_pip_install_from_a_git_url(tmp_path):
    python = environment_with_torch(tmp_path / "venv")
    shell(python, "-m", "pip", "install", "--no-deps", f"git+{ROOT.as_uri()}")
    run_main_job(python, tmp_path)
