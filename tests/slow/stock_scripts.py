"""Runs the scripts in stock/ under `python -m halfwatch`, in each dtype.

They know nothing of halfwatch. Each takes a dtype and a file for its result. The right verdict is
a finding if that result is far from fp32's, and else ok; and watching must not change it.

Usage: python stock_scripts.py [script's name ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import halfwatch

BROKEN = 0.1  # the relative error


def result_of(words, script, dtype, folder):
    file = folder / "result.pt"
    file.unlink(missing_ok=True)
    done = subprocess.run([sys.executable, *words, script, dtype, file], capture_output=True)
    return torch.load(file).detach().double() if file.exists() else None, done.returncode


def check(script, folder):
    """Yields whether each verdict is right."""
    for dtype in ("float32", "bfloat16", "float16"):
        plain, _ = result_of([], script, dtype, folder)
        if dtype == "float32":
            wide = plain
        saved = folder / "report.json"
        watched, status = result_of(["-m", "halfwatch", "--json", saved], script, dtype, folder)
        report = halfwatch.Report.load(saved)
        if plain is None:  # the library cannot run in this dtype
            outcome, right = "throws", watched is None and status in (1, 2)
        else:
            error = ((plain - wide).norm() / wide.norm()).nan_to_num(torch.inf).item()
            same = watched is not None and torch.allclose(plain, watched, 0, 0, equal_nan=True)
            outcome, right = f"{error:.2%} off", same and status == int(error > BROKEN)
        verdict = str(report).splitlines()[0] if right else f"WRONG, exit {status}\n{report}"
        print(f"{script.stem:24}{dtype:10}{outcome:14}{verdict}", flush=True)
        yield right


if __name__ == "__main__":
    scripts = sorted(Path(__file__).with_name("stock").glob("*.py"))
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [
            right
            for script in scripts
            if script.stem in sys.argv[1:] or len(sys.argv) == 1
            for right in check(script, Path(folder))
        ]
    print(f"{sum(verdicts)} of {len(verdicts)} right")
    sys.exit(not verdicts or not all(verdicts))
