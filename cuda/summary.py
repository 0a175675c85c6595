"""Judges what check.sh has left in its results folder, and prints the tables for docs/limits.md.

An exit status is not enough: gtest, pytest and Google Benchmark all exit with 0 after a skip.
"""

import argparse
import json
import operator
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

PREPARATIONS = ("configure", "build", "install")
TIMED_OUT = 124
LOG_LINES = 40
# For an H100. A miss is shown and does not fail the check, since the figures depend on the GPU.
TARGETS = {
    ("scan", "read/scan"): ("at least", 0.9),
    ("scan", "aminmax/scan"): ("above", 1),
    ("forward/compute_bound", "watched/plain"): ("at most", 1.1),
    ("forward/launch_bound", "watched/plain"): ("at most", 1.5),
    ("decode", "watched/plain"): ("at most", 1.5),
}
MEETS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}


@dataclass
class Check:
    name: str
    seconds: int | None = None
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)  # their reasons
    benchmarks: list[dict[str, Any]] = field(default_factory=list)

    def ok(self, rehearsal: bool) -> bool:
        return not self.failures and (rehearsal or not self.skips)

    def outcome(self, rehearsal: bool) -> str:
        parts = [f"{self.passed} passed"] if self.passed else []
        parts += [f"{count} skipped ({reason})" for reason, count in Counter(self.skips).items()]
        parts += self.failures[:3]
        if len(self.failures) > 3:
            parts.append(f"{len(self.failures) - 3} more")
        return ("" if self.ok(rehearsal) else "**FAILED**: ") + ("; ".join(parts) or "done")


def read_tests(path: Path, check: Check) -> None:
    """Both gtest and pytest write JUnit's XML."""
    for test in ElementTree.parse(path).iter("testcase"):
        skip = test.find("skipped")
        if test.find("failure") is not None or test.find("error") is not None:
            check.failures.append(f"`{test.get('name')}` failed")
        elif skip is not None:
            # gtest puts the file and line first.
            check.skips.append((skip.get("message", "").strip() or "no reason").splitlines()[-1])
        elif test.get("status") == "notrun":
            check.skips.append("disabled")
        else:
            check.passed += 1


def read_benchmarks(path: Path, check: Check) -> None:
    for run in json.loads(path.read_text())["benchmarks"]:
        if run.get("skipped") or run.get("error_message") == "no GPU":
            check.skips.append(run.get("skip_message") or run["error_message"])
        elif run.get("error_occurred"):
            check.failures.append(f"`{name_of(run)}`: {run['error_message']}")
        else:
            check.passed += 1
            check.benchmarks.append(run)


def read_check(folder: Path, name: str) -> Check:
    check = Check(name)
    status_file = folder / f"{name}.status"
    if not status_file.exists():
        check.skips.append("not run")
        return check
    status, check.seconds = map(int, status_file.read_text().split())
    if status != 0:
        check.failures.append("out of time" if status == TIMED_OUT else f"exit status {status}")
    if name in PREPARATIONS:
        return check
    try:
        if name == "benchmarks":
            read_benchmarks(folder / f"{name}.json", check)
        else:
            read_tests(folder / f"{name}.xml", check)
    except (OSError, ValueError, ElementTree.ParseError):
        check.failures.append("no results")
    if not (check.passed or check.skips or check.failures):
        check.failures.append("nothing ran")
    return check


def name_of(run: dict[str, Any]) -> str:
    return re.sub(r"/iterations:\d+", "", run["name"])


def counter_rows(run: dict[str, Any]) -> Iterator[list[str]]:
    name = name_of(run)
    targets = {key: target for (start, key), target in TARGETS.items() if name.startswith(start)}
    for counter, value in run.items():
        if "/" not in counter and not counter.endswith("_us"):
            continue
        target = ""
        if counter in targets:
            relation, bound = targets[counter]
            target = f"{relation} {bound}: {'met' if MEETS[relation](value, bound) else 'missed'}"
        yield [f"`{name}`", f"`{counter}`", f"{value:,.{0 if value >= 100 else 2}f}", target]


def first_line_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "none"


def machine() -> list[str]:
    gpu, driver = (
        first_line_of("nvidia-smi", f"--query-gpu={what}", "--format=csv,noheader")
        for what in ("name", "driver_version")
    )
    return [gpu, driver, metadata.version("torch")]


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    lines = ["| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in [heads, *rows]]
    print("", lines[0], "|---" * len(heads) + "|", *lines[1:], sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true", help="list skips, and accept them")
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="+")
    args = parser.parse_args()
    checks = [read_check(args.folder, name) for name in args.checks]
    failed = [check for check in checks if not check.ok(args.rehearsal)]

    for check in failed:
        if (log := args.folder / f"{check.name}.log").exists():
            lines = log.read_text(errors="replace").splitlines()
            print(f"\n== The end of {log}", *lines[-LOG_LINES:], sep="\n")
    if args.rehearsal:
        print("\nA rehearsal: nothing below has run on a GPU.")
    print_table(["GPU", "Driver", "torch"], [machine()])
    print_table(
        ["Check", "Outcome", "Time"],
        [
            [c.name, c.outcome(args.rehearsal), "" if c.seconds is None else f"{c.seconds} s"]
            for c in checks
        ],
    )
    if rows := [row for check in checks for run in check.benchmarks for row in counter_rows(run)]:
        print_table(["Benchmark", "Counter", "Measured", "Target on an H100"], rows)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
