import subprocess
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / ".ci" / "layers"


@pytest.mark.parametrize(
    ("folder", "included", "allowed"),
    [
        ("verdict", "shadow", True),
        ("shadow", "verdict", False),
        ("render", "scan", False),
        ("misc", "core", False),
    ],
)
def test_a_folder_includes_only_those_above_it(tmp_path, folder, included, allowed):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "a.cpp").write_text(f'#include "{included}/b.h"\n')
    assert (subprocess.run([CHECK, tmp_path]).returncode == 0) == allowed
