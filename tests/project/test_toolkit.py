"""A CUDA toolkit of another major version than LibTorch's is not used. Nothing is built."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
TORCH = Path(torch.__file__).parent
NVCC = shutil.which("nvcc")

pytestmark = pytest.mark.skipif(NVCC is None, reason="no nvcc")


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")  # shared, since finding a C++ compiler takes longest

    def run(libtorch, nvcc, switch):
        options = [
            f"-DLibTorch_ROOT={libtorch}",
            f"-DCMAKE_CUDA_COMPILER={nvcc}",
            f"-DHALFWATCH_CUDA={switch}",
            "-DHALFWATCH_BUILD_CLI=OFF",
        ]
        command = ["cmake", "-S", ROOT, "-B", build, *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.fixture(scope="module")
def toolkit():
    return re.search(r"release ([\d.]+)", subprocess.check_output([NVCC, "-V"], text=True))[1]


def libtorch_that_loads(runtime, folder):
    (folder / "lib").mkdir()
    (folder / "lib/libtorch_cpu.so").touch()
    (folder / "lib/libc10_cuda.so").write_bytes(b"\x7fELF\0libc10.so\0%b\0" % runtime.encode())
    for shared in ("include", "share"):
        (folder / shared).symlink_to(TORCH / shared)
    return folder


def test_on_refuses_and_names_both_versions(configure, toolkit, tmp_path):
    code, said = configure(libtorch_that_loads("libcudart.so.99", tmp_path), NVCC, "ON")
    assert code != 0
    assert f"toolkit is CUDA {toolkit}, but LibTorch was built with CUDA 99." in said


def test_auto_warns_and_goes_without_cuda(configure, toolkit, tmp_path):
    bundled = "libcudart-d0da41ae.so.11.0"
    code, said = configure(libtorch_that_loads(bundled, tmp_path), NVCC, "AUTO")
    assert code == 0, said
    assert f"toolkit is CUDA {toolkit}, but LibTorch was built with CUDA 11." in said
    assert "CUDA scanner OFF" in said


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA")
def test_the_version_of_the_installed_torch_is_read(configure, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 98.7, V98.7.1'\n")
    nvcc.chmod(0o755)
    code, said = configure(TORCH, nvcc, "ON")
    major = torch.version.cuda.split(".")[0]
    assert code != 0
    assert f"toolkit is CUDA 98.7, but LibTorch was built with CUDA {major}." in said
