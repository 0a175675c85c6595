"""The `halfwatch` command, `python -m halfwatch` and the pytest marker, as a user runs them."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
import torch

import halfwatch
import torchscript
from commands import COMMAND, MODULE, ROOT, assert_refused, execute, rewrite_archive
from models import Stack, big

SUPPORT = ROOT / "tests/support"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model, x = Stack(), big().float()
    torchscript.script(model).save(folder / "model.pt")
    torchscript.freeze(torchscript.script(model.eval())).save(folder / "frozen.pt")
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    torch.save(model.state_dict(), folder / "weights.pt")
    torch.save(x, folder / "x.pt")
    torch.save({"x": x}, folder / "named.pt")
    torch.save((x / 100,), folder / "small.pt")
    (folder / "cut.pt").write_bytes((folder / "model.pt").read_bytes()[:2000])
    (folder / "model.onnx").write_bytes(b"\x08\x09\x12\x07pytorch")
    rewrite_archive(
        folder / "model.pt",
        folder / "newer.pt",
        lambda name, data: b"99\n" if name.endswith("version") else data,
    )
    shutil.copy(SUPPORT / "models.py", folder)
    return folder


@pytest.fixture
def call(folder):
    return lambda line, program=(COMMAND,): execute(folder, *program, *line.split())


@pytest.fixture
def module(call):
    return lambda line: call(line, MODULE)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("run model.pt --dtype fp16 --input x.pt", 1, "at      layers.0.norm"),
        ("run model.pt --dtype fp16 named.pt", 1, "overflow in aten::pow"),
        ("run model.pt --dtype fp16 -i 2x8:fp32:300..400 --allow pow", 0, "allowed"),
        ("run model.pt --dtype fp16 -i small.pt --table", 0, "aten::rsqrt"),
        ("run frozen.pt --dtype fp16 -i x.pt", 1, "overflow in aten::pow"),
        ("run model.pt -i 2x8 --include @nowhere", 3, "no floating-point op was observed"),
        ("run model.pt -i 2x8:fp16", 0, "ok"),
        ("forecast model.pt -i x.pt", 1, "forecast for fp16"),
        ("forecast model.pt -i x.pt --dtype bf16", 0, "ok"),
        ("compare model.pt -i x.pt --dtype bf16", 0, "ok"),
    ],
)
def test_verdicts_and_exit_status(call, line, status, text):
    code, out, err = call(line)
    assert (code, err) == (status, "")
    assert text in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.pt", "no such file"),
        ("run cut.pt", "truncated"),
        ("run weights.pt", "state dict"),
        ("run model.onnx", "ONNX"),
        ("run model.pt2", "python -m halfwatch"),
        ("run newer.pt", "newer torch"),
        ("run model.pt", "forward(Tensor x)"),
        ("run model.pt -i 2x9", "the model threw"),
        ("run model.pt -i 2x8:fp17", "'fp17' is not a dtype"),
        ("run model.pt -i model.pt", "it is a model"),
        ("run model.pt -i 999999x999999", "at most"),
        ("run model.pt -i x.pt --method encode", "choose with --method from: forward"),
        ("run model.pt -i x.pt --max-ops 0", "max_ops"),
        ("run model.pt -i x.pt --json nowhere/r.json", "no folder nowhere"),
        ("show model.pt", "zip archive"),
        ("replay x.pt", "not a halfwatch capture"),
        ("explode", "--help"),
    ],
)
def test_misuse_gets_one_line_with_the_cause(call, line, cause):
    assert_refused(call(line), cause)


def test_from_a_finding_to_a_plan_and_a_replay_in_another_process(call, folder):
    broken = "model.pt --dtype fp16 -i x.pt"
    report = json.loads(call(f"run {broken} --json - --capture-dir captures")[1])
    code, out, _ = call(f"replay {report['findings'][0]['capture']}")
    assert (code, "it fails again" in out) == (1, True)
    code, out, err = call(f"plan {broken} --json plan.json")
    assert (code, "layers.0.norm: aten::pow" in out, "pass 1" in err) == (0, True, True)
    assert call(f"run {broken} --plan plan.json")[0] == 0


def test_saved_reports_are_shown_compared_and_merged(call, folder):
    call("run model.pt -i x.pt --json wide.json --rank 0")
    call("run model.pt -i x.pt --json half.json --rank 1 --dtype fp16")
    assert call("show half.json --html half.html")[0] == 1
    assert (folder / "half.html").read_text().startswith("<!doctype html>")
    assert call("diff wide.json wide.json")[0] == 0
    code, out, _ = call("diff wide.json half.json")
    assert (code, "part ways at aten::pow" in out) == (1, True)
    assert "rank 1" in call("merge wide.json half.json")[1]


def test_colour_on_a_terminal():
    reader, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    subprocess.run(
        [COMMAND, "show", SUPPORT / "fixtures/v1.report.json"],
        stdout=terminal,
        env=environment,
    )
    assert os.read(reader, 20).startswith(b"\x1b[1;31mhalfwatch")
    os.close(reader)
    os.close(terminal)


def test_an_unchanged_script_is_watched(module, folder):
    (folder / "script.py").write_text(
        "import sys, models\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:])\n"
        "    models.Stack().half()(models.big() / int(sys.argv[2]))\n"
        "    sys.exit(int(sys.argv[3]))\n"
    )
    code, out, err = module("--json script.json script.py --json 1 0")
    assert (code, out, "layers.0.norm" in err) == (1, "['--json', '1', '0']\n", True)
    assert halfwatch.Report.load(folder / "script.json").first.op == "aten::pow"
    assert module("script.py - 100 0")[0] == 0
    assert module("script.py - 100 5")[0] == 2


def test_an_exported_program_is_watched(module):
    code, _, err = module("model.pt2 --dtype fp16")
    assert (code, "layers.0.norm" in err, "models.py:" in err) == (1, True, True), err
    assert module("--dtype fp16 model.pt2 small.pt")[0] == 0
    code, _, err = module("model.pt")
    assert (code, "halfwatch run" in err) == (2, True)


def test_the_pytest_marker(call, folder):
    (folder / "test_user.py").write_text(
        "import pytest, models\n"
        "@pytest.mark.halfwatch\n"
        "def test_broken(): models.Stack().half()(models.big())\n"
        "@pytest.mark.halfwatch(allow=['pow'])\n"
        "def test_allowed(): models.Stack().half()(models.big())\n"
        "def test_unmarked(): models.Stack().half()(models.big())\n"
    )
    _, out, _ = call("-q -p no:cacheprovider test_user.py", (sys.executable, "-m", "pytest"))
    assert "1 failed, 2 passed" in out
    assert "at      layers.0.norm" in out
