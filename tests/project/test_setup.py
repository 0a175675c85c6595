"""Which torch the Makefile's set-up takes."""

import os
import subprocess
import venv
from pathlib import Path

SETUP = Path(__file__).parents[2] / "cmake/setup.sh"


def test_a_torch_that_is_asked_for_is_not_replaced_by_another(tmp_path):
    venv.create(tmp_path, with_pip=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    (site / "torch-2.11.0+cpu.dist-info").mkdir()
    (site / "torch-2.11.0+cpu.dist-info/METADATA").write_text("Name: torch\nVersion: 2.11.0+cpu\n")

    def set_up(version):
        env = os.environ | {"VENV": str(tmp_path), "TORCH": version, "LIBTORCH": ""}
        return subprocess.run([SETUP, "pip"], env=env, capture_output=True, text=True, check=False)

    assert set_up("").returncode == 0
    assert set_up("2.11.0").returncode == 0
    refused = set_up("2.14.1")
    assert refused.returncode == 1
    assert "has another torch than 2.14.1" in refused.stderr
