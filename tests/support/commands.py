"""What the tests of the two commands share."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import halfwatch

COMMAND = Path(halfwatch.__file__).parent / "bin/halfwatch"
ROOT = Path(__file__).parents[2]
PROGRAMS = Path(os.environ.get("HALFWATCH_BUILD", ROOT / "build/release")) / "bin"
MODULE = (sys.executable, "-m", "halfwatch")


def execute(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def assert_refused(result, cause):
    code, out, err = result
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert cause in err


def rewrite_archive(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
