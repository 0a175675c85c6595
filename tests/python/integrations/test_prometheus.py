"""The two example servers, and their metrics as promtool reads them."""

import math
import shutil
import subprocess
import sys

import prometheus_client
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import halfwatch
from commands import PROGRAMS, ROOT, execute
from halfwatch.integrations.prometheus import Collector


@pytest.fixture
def checked(missing):
    """Gives the values in a text that promtool has found no fault with."""
    if not (promtool := shutil.which("promtool")):
        missing("promtool is not installed")

    def check(text):
        subprocess.run([promtool, "check", "metrics"], input=text.encode(), check=True)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.startswith("halfwatch")
        }

    return check


@pytest.mark.parametrize("language", ["cpp", "python"])
def test_a_server_explains_both_of_its_faults(tmp_path, checked, missing, language, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    server = [PROGRAMS / "server"] if language == "cpp" else [sys.executable, "examples/server.py"]
    if language == "cpp" and not server[0].exists():
        missing("prometheus-cpp is not installed")
    status, out, err = execute(ROOT, *server, "20000", tmp_path / "metrics.txt")
    assert status == 0, out + err
    assert "fp16 overflow in aten::matmul" in out and "run     request 8050\n" in out
    assert "result of request 14050: it held NaN, but the same request was right" in out
    values = checked((tmp_path / "metrics.txt").read_text())
    assert 200 < values.pop(("halfwatch_watched_total",)) <= 400
    assert values.pop(("halfwatch_findings_total",)) >= 1
    assert values.pop(("halfwatch_headroom", "attention.keys"), 1) > 0
    assert values == {
        ("halfwatch_requests_total",): 20000,
        ("halfwatch_bad_results_total",): 2,
        ("halfwatch_not_reproduced_total",): 1,
        ("halfwatch_headroom", ""): -math.inf,
        ("halfwatch_headroom", "attention"): -math.inf,
    }


def test_a_modules_name_stays_a_label(checked):
    name, monitor = 'a"} 1\nhalfwatch_up{b="\\ \u00fc', halfwatch.Monitor()
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(monitor))
    assert (
        checked(prometheus_client.generate_latest(registry).decode())[("halfwatch_requests_total",)]
        == 0
    )
    with halfwatch.Scope(name):
        monitor.run("", lambda: torch.ones(2, dtype=torch.half) * 4094)
    values = checked(prometheus_client.generate_latest(registry).decode())
    assert values["halfwatch_headroom", name] == 4
